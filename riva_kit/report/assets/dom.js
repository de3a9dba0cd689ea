// Formatting and DOM helpers. Names enter the DOM only as text nodes and attributes, so they are never parsed as HTML.

const getElement = (id) => document.getElementById(id);
const getCellClassName = (classId) => data.classes[classId].name;
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
const formatScore = (value) => value.toFixed(data.decimals);
const formatPercent = (fraction) => `${100 * fraction}%`;

function formatCount(count, singular, plural = `${singular}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;
}

function formatLabel(cell) {
  return cell.label === NONE ? "no labelled cell" : `labelled ${getCellClassName(cell.label)}`;
}

function formatResolution(image) {
  if (!image) return "picture left out";
  return image.scale === 1 ? "full resolution" : `reduced to ${Math.round(100 * image.scale)}%`;
}

/** The tooltip and accessible name of `cell`. */
function describeCell(cell) {
  const parts = [cell.marked ? `${getCellClassName(cell.class)} ${formatScore(cell.scores[cell.class])}` : "Missed"];
  if (cell.flagged) parts.push("flagged");
  if (data.hasTruth) parts.push(formatLabel(cell));
  return `${parts.join(", ")}, in ${cell.field.name}`;
}

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** The nodes that show the predicted class of `cell`: a colour swatch and the class name. */
function createClassCaption(cell) {
  if (!cell.marked) return ["Missed"];
  const { colour, name } = data.classes[cell.class];
  return [createElement("span", { className: "swatch", style: `background: ${colour}` }), name];
}

/** An <img> of `image`, positioned in a parent that spans the given region (left, top, width, height) of the field. */
function createPositionedImage(image, [regionLeft, regionTop, regionWidth, regionHeight]) {
  const [left, top, right, bottom] = image.box;
  const element = createElement("img", { src: image.getUrl(), alt: "", draggable: false });
  Object.assign(element.style, {
    left: formatPercent((left - regionLeft) / regionWidth),
    top: formatPercent((top - regionTop) / regionHeight),
    width: formatPercent((right - left) / regionWidth),
    height: formatPercent((bottom - top) / regionHeight),
  });
  return element;
}

/** A square crop of `size` field pixels, centred on `cell`. */
function createCrop(cell, size) {
  const image = getCellImage(cell);
  const crop = createElement("span", { className: "crop" });
  if (image) crop.append(createPositionedImage(image, [cell.x - size / 2, cell.y - size / 2, size, size]));
  if (image?.scale !== 1) crop.append(createElement("small", {}, image ? "reduced" : "no picture"));
  return crop;
}

/** A button that selects `cell`: a thumbnail in the gallery, or a marker in the field. */
function createCellButton(cell, className, ...children) {
  const title = describeCell(cell);
  const button = createElement("button", { type: "button", className, tabIndex: -1, title }, ...children);
  button.setAttribute("aria-label", title);
  button.dataset.cell = cell.index;
  button.classList.toggle("flagged", cell.flagged);
  return button;
}

/** Move `aria-current` and the roving tabindex to the button of `cell` in `container`, and return that button. */
function setCurrentButton(container, cell) {
  for (const button of container.querySelectorAll("[data-cell][tabindex='0']")) {
    button.tabIndex = -1;
    button.removeAttribute("aria-current");
  }
  const current = cell && container.querySelector(`[data-cell="${cell.index}"]`);
  current?.setAttribute("aria-current", "true");
  (current ?? container.querySelector("[data-cell]"))?.setAttribute("tabindex", "0");
  return current;
}

/** The cell button in `container` that an arrow, Home or End key `event` moves the focus to, or undefined. */
function findNavigationTarget(container, event) {
  const buttons = [...container.querySelectorAll("[data-cell]")];
  const index = buttons.indexOf(event.target);
  const arrowTargets = { ArrowLeft: index - 1, ArrowUp: index - 1, ArrowRight: index + 1, ArrowDown: index + 1 };
  const targetIndex = { ...arrowTargets, Home: 0, End: buttons.length - 1 }[event.key];
  if (index < 0 || targetIndex === undefined || event.altKey || event.metaKey) return undefined;
  event.preventDefault();
  return buttons[targetIndex];
}

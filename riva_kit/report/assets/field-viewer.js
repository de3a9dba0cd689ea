// The field image with its markers. Panzoom transforms the empty #gesture-layer, and #zoom-layer is resized to match.
// #zoom-layer has no CSS transform, so the outlines and captions of the markers keep their size at any zoom.

const MARKER_SIZE = 0.55; // in box widths
const MIN_INITIAL_BOX_SIZE = 24; // in screen pixels; a large field opens zoomed in to reach it
const MAX_MAGNIFICATION = 6; // screen pixels per field pixel
const PAN_STEP = 60; // in screen pixels
const viewport = getElement("viewport");
let fieldSize = [1, 1]; // of the rendered field

function applyView(gestureLayer, view) {
  const { x, y, scale } = clampView(view);
  gestureLayer.style.transform = `scale(${scale}) translate(${x}px, ${y}px)`; // Panzoom reads it to zoom at the cursor.
  Object.assign(getElement("zoom-layer").style, {
    width: formatPercent(scale),
    height: formatPercent(scale),
    left: formatPercent((1 - scale) / 2 + (x * scale) / viewport.clientWidth),
    top: formatPercent((1 - scale) / 2 + (y * scale) / viewport.clientHeight),
  });
}

const panzoom = Panzoom(getElement("gesture-layer"), {
  canvas: true,
  minScale: 1,
  step: 0.5,
  overflow: "clip",
  cursor: "grab",
  handleStartEvent: () => {}, // Keeps the default action of pointerdown: focusing the viewport or clicking a marker.
  setTransform: applyView,
});

/** Screen pixels per field pixel when the entire field fits the viewport. */
function getFitScale() {
  return Math.min(viewport.clientWidth / fieldSize[0], viewport.clientHeight / fieldSize[1]);
}

/** Clamp a view to the bounds of the field. Panzoom's `contain` option would use the bounds of #gesture-layer. */
function clampView({ x, y, scale }) {
  function clampOffset(offset, fieldLength, viewportLength) {
    const maxOffset = Math.max((fieldLength * getFitScale() - viewportLength / scale) / 2, 0);
    return clamp(offset, -maxOffset, maxOffset);
  }
  return {
    x: clampOffset(x, fieldSize[0], viewport.clientWidth),
    y: clampOffset(y, fieldSize[1], viewport.clientHeight),
    scale,
  };
}

function panTo(x, y) {
  const view = clampView({ x, y, scale: panzoom.getScale() });
  panzoom.pan(view.x, view.y);
}

function panBy(deltaX, deltaY) {
  const { x, y } = panzoom.getPan();
  panTo(x - deltaX / panzoom.getScale(), y - deltaY / panzoom.getScale());
}

function panToCell({ x, y }) {
  panTo((fieldSize[0] / 2 - x) * getFitScale(), (fieldSize[1] / 2 - y) * getFitScale());
}

/** Position `element` at the centre of a cell, clamped to the bounds of its field. */
function positionElement(element, { x, y, field }) {
  element.style.left = formatPercent(clamp(x / field.size[0], 0, 1));
  element.style.top = formatPercent(clamp(y / field.size[1], 0, 1));
}

function createMarker(cell, mode) {
  const isMissed = cell[mode] === NONE;
  const classId = isMissed ? cell.label : cell[mode];
  const caption = createElement("span", {}, (isMissed ? "missed " : "") + getCellClassName(classId));
  const marker = createCellButton(cell, "marker", caption);
  marker.classList.toggle("missed", isMissed);
  marker.classList.toggle("flagged", cell.flagged && mode === "class");
  marker.classList.toggle("caption-below", cell.y < data.boxWidth);
  marker.style.color = data.classes[classId].colour;
  positionElement(marker, cell);
  return marker;
}

function describeField(field) {
  const countCells = (predicate) => field.cells.filter(predicate).length;
  const counts = [`${countCells((cell) => cell.marked)} marked`];
  if (hasFlags) counts.push(`${countCells((cell) => cell.flagged)} flagged`);
  if (data.hasTruth) counts.push(`${countCells((cell) => !cell.marked)} missed`);
  return `${counts.join(", ")}; ${formatResolution(field.image)}`;
}

/** The value of #marker-mode selects what the markers show: the predicted `class`, the `label`, or `none`. */
function renderMarkers(field) {
  const mode = getElement("marker-mode").value;
  const cells = { class: field.cells, label: field.cells.filter((cell) => cell.label !== NONE), none: [] }[mode];
  const markers = getElement("markers");
  markers.replaceChildren();
  for (const cell of cells) markers.append(createMarker(cell, mode));
  markers.classList.toggle("with-captions", getElement("show-captions").checked);
}

function renderField(field) {
  fieldSize = field.size;
  const [width, height] = field.size;
  const crops = field.image?.scale === 1 ? [] : field.cells.map((cell) => cell.crop);
  const region = [0, 0, width, height];
  const imageElements = [field.image, ...crops].filter(Boolean).map((image) => createPositionedImage(image, region));
  getElement("field-images").replaceChildren(...imageElements);
  getElement("field-layer").style.setProperty("--aspect-ratio", width / height);
  getElement("field-layer").style.setProperty("--marker-size", formatPercent((MARKER_SIZE * data.boxWidth) / width));
  getElement("field-count").textContent = describeField(field);
  renderMarkers(field);
  panzoom.setOptions({ maxScale: Math.max(MAX_MAGNIFICATION / getFitScale(), 1) });
  panzoom.zoom(field.cells.length ? MIN_INITIAL_BOX_SIZE / (data.boxWidth * getFitScale()) : 1);
}

/** Move the crosshair and the view to `cell`. Without a cell, hide the crosshair and centre the view. */
function moveCrosshair(cell) {
  getElement("crosshair").hidden = !cell;
  if (!cell) return panTo(0, 0);
  positionElement(getElement("crosshair"), cell);
  panToCell(cell);
}

function isInViewport(element) {
  const [rect, bounds] = [element.getBoundingClientRect(), viewport.getBoundingClientRect()];
  return rect.right > bounds.left && rect.left < bounds.right && rect.bottom > bounds.top && rect.top < bounds.bottom;
}

/** Zoom by one step in `direction` (1 or -1). The selected `cell` stays visible if it was. */
function zoomBy(direction, cell) {
  const wasVisible = cell && isInViewport(getElement("crosshair"));
  if (direction > 0) panzoom.zoomIn();
  else panzoom.zoomOut();
  if (wasVisible) panToCell(cell);
  else panBy(0, 0);
}

function zoomToFit() {
  panzoom.zoom(1);
  panTo(0, 0);
}

function handleViewportKey(event, cell) {
  const zoomIn = () => zoomBy(1, cell);
  const zoomAction = { "+": zoomIn, "=": zoomIn, "-": () => zoomBy(-1, cell), 0: zoomToFit }[event.key];
  const direction = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
  const panAction = () => panBy(direction[0] * PAN_STEP, direction[1] * PAN_STEP);
  const action = zoomAction ?? (direction && event.target === viewport && panAction);
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
}

function handleViewportWheel(event) {
  // The wheel scrolls the page unless the viewport has the focus. Browsers report a touchpad pinch with `ctrlKey`.
  if (!event.ctrlKey && !viewport.contains(document.activeElement)) return;
  panzoom.zoomWithWheel(event);
  panBy(0, 0);
}

// The gallery of cell thumbnails, its two menus, and its CSV download.

const THUMBNAIL_CROP_FRACTION = 0.8; // of `data.cropSize`

function createThumbnail(cell) {
  const button = createCellButton(cell, "thumbnail", createCrop(cell, THUMBNAIL_CROP_FRACTION * data.cropSize));
  const classScore = cell.marked ? formatScore(cell.scores[cell.class]) : "";
  button.append(createElement("span", {}, createElement("b", {}, ...createClassCaption(cell)), classScore));
  const abnormalScore = createElement("span", {}, formatScore(cell.abnormal));
  if (hasFlags) button.append(createElement("span", { className: "abnormal" }, "abnormal ", abnormalScore));
  if (data.hasTruth) button.append(createElement("small", {}, formatLabel(cell)));
  return button;
}

/** Render the first `pageSize` of `items` into `list`. Returns `list` and a button that appends the next page. */
function paginateItems(list, items, pageSize, renderItem, noun) {
  const loadMoreButton = createElement("button", { type: "button", className: "load-more" });
  function appendPage() {
    const elements = items.slice(list.children.length, list.children.length + pageSize).map(renderItem);
    list.append(...elements);
    const remainingCount = items.length - list.children.length;
    loadMoreButton.textContent = `${formatCount(remainingCount, `more ${noun}`)}…`;
    loadMoreButton.hidden = remainingCount === 0;
    return elements[0];
  }
  loadMoreButton.addEventListener("click", () => {
    const firstElement = appendPage();
    (firstElement.querySelector("[data-cell]") ?? firstElement).focus();
  });
  appendPage();
  return [list, loadMoreButton];
}

function createThumbnailGrid(cells, pageSize) {
  return paginateItems(createElement("div", { className: "thumbnails" }), cells, pageSize, createThumbnail, "cell");
}

function createSlideGroups(gallery, cells) {
  const slides = data.slides.map((name, slideIndex) => ({ name, slideIndex, cells: [] }));
  for (const cell of cells) slides[cell.field.slideIndex].cells.push(cell);
  function createGroup({ name, slideIndex, cells }) {
    const link = createElement("a", { href: formatFragment({ gallery, slideIndex }), tabIndex: -1 }, name);
    const heading = createElement("h3", {}, link, " ", createElement("small", {}, formatCount(cells.length, "cell")));
    const grid = createThumbnailGrid(cells, data.pageSizes.cellsPerSlide);
    return createElement("div", { className: "slide" }, heading, ...grid);
  }
  const nonEmptySlides = slides.filter(({ cells }) => cells.length);
  return paginateItems(createElement("div"), nonEmptySlides, data.pageSizes.slides, createGroup, "slide");
}

function downloadCsv(nuclei) {
  const file = new Blob([data.csvHeader, ...nuclei.map((cell) => cell.csv)], { type: "text/csv" });
  createElement("a", { href: URL.createObjectURL(file), download: "nuclei.csv" }).click();
}

function renderGallery(gallery, slideIndex) {
  const cells = getGalleryCells(gallery, slideIndex);
  const isGrouped = gallery.is_grouped_by_slide && data.hasSlides && slideIndex === null;
  const children = isGrouped ? createSlideGroups(gallery, cells) : createThumbnailGrid(cells, data.pageSizes.cells);
  getElement("gallery").replaceChildren(...children);
  getElement("gallery").scrollTop = 0;
  getElement("gallery-count").textContent = formatCount(cells.length, "cell");

  const nuclei = cells.filter((cell) => cell.marked);
  Object.assign(getElement("save-csv"), {
    textContent: `Save ${formatCount(nuclei.length, "marked nucleus", "marked nuclei")} as CSV`,
    hidden: nuclei.length === 0,
    onclick: () => downloadCsv(nuclei),
  });
}

/** Scroll the gallery until `thumbnail` is visible. Unlike `scrollIntoView`, this never scrolls the page. */
function scrollToThumbnail(thumbnail) {
  const gallery = getElement("gallery");
  const [rect, bounds] = [thumbnail, gallery].map((element) => element.getBoundingClientRect());
  gallery.scrollTop += Math.min(rect.top - bounds.top - 32, 0) + Math.max(rect.bottom - bounds.bottom + 4, 0);
}

function populateGalleryMenus() {
  const optionGroups = new Map();
  for (const { menu_group: label, title, key } of data.galleries) {
    if (!optionGroups.has(label)) optionGroups.set(label, createElement("optgroup", { label }));
    optionGroups.get(label).append(new Option(title, key));
  }
  getElement("gallery-select").append(...optionGroups.values());
  getElement("slide-select").add(new Option(data.hasSlides ? "All slides" : "All fields", ""));
  data.slides.forEach((name, index) => getElement("slide-select").add(new Option(name, index)));
}

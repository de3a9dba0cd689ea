// Renders the selection in the URL fragment, and translates clicks and key presses into new fragments.

const DRAG_THRESHOLD = 5; // in pixels; a pointer that moves further is dragging, not clicking
let selection = {};

function renderSelection(newSelection) {
  const { gallery, slideIndex, field, cell } = newSelection;
  if (gallery !== selection.gallery || slideIndex !== selection.slideIndex) renderGallery(gallery, slideIndex);
  if (field !== selection.field) renderField(field);
  selection = newSelection;
  getElement("gallery-select").value = gallery.key;
  getElement("slide-select").value = slideIndex ?? "";
  getElement("field-select").value = field.index;
  renderCellDetail(cell);
  moveCrosshair(cell);
  setCurrentButton(getElement("markers"), cell);
  const thumbnail = setCurrentButton(getElement("gallery"), cell);
  if (thumbnail) scrollToThumbnail(thumbnail);
}

/** With `replaceHistory`, the fragment replaces the current history entry, so Back skips arrow-key steps. */
function navigateTo(fragment, replaceHistory = false) {
  const url = new URL(fragment, location.href); // not the base URL, which differs in a notebook's iframe
  if (fragment !== location.hash) history[replaceHistory ? "replaceState" : "pushState"](null, "", url);
  renderSelection(parseFragment());
}

function selectCell(button, replaceHistory = false) {
  const { gallery, slideIndex } = selection;
  navigateTo(formatFragment({ gallery, slideIndex, cell: data.cells[button.dataset.cell] }), replaceHistory);
}

function addGalleryListeners() {
  const [gallerySelect, slideSelect] = [getElement("gallery-select"), getElement("slide-select")];
  for (const menu of [gallerySelect, slideSelect]) {
    menu.addEventListener("change", () => {
      navigateTo(formatFragment({ gallery: findGallery(gallerySelect.value), slideIndex: slideSelect.value || null }));
    });
  }
  getElement("gallery").addEventListener("click", (event) => {
    const button = event.target.closest("[data-cell]");
    if (!button) return;
    selectCell(button);
    getElement("cell-pane").scrollIntoView({ block: "nearest" });
    const isKeyboardClick = event.detail === 0;
    const focusTarget = getElement("markers").querySelector("[aria-current]") ?? viewport;
    if (isKeyboardClick) focusTarget.focus({ preventScroll: true });
  });
  function focusGallery() {
    getElement("viewer").scrollIntoView();
    getElement("gallery").querySelector("[data-cell][tabindex='0']")?.focus();
  }
  getElement("back-to-gallery").addEventListener("click", focusGallery);
  getElement("cell-pane").addEventListener("keydown", (event) => event.key === "Escape" && focusGallery());
}

function addFieldListeners() {
  getElement("field-select").addEventListener("change", (event) => {
    const { gallery, slideIndex } = selection;
    navigateTo(formatFragment({ gallery, slideIndex, field: data.fields[event.target.value] }));
  });
  for (const control of [getElement("marker-mode"), getElement("show-captions")]) {
    control.addEventListener("change", () => {
      renderMarkers(selection.field);
      setCurrentButton(getElement("markers"), selection.cell);
    });
  }
  getElement("zoom-in").addEventListener("click", () => zoomBy(1, selection.cell));
  getElement("zoom-out").addEventListener("click", () => zoomBy(-1, selection.cell));
  getElement("zoom-fit").addEventListener("click", zoomToFit);
  viewport.addEventListener("keydown", (event) => handleViewportKey(event, selection.cell));
  viewport.addEventListener("wheel", handleViewportWheel, { passive: false });
  getElement("gesture-layer").addEventListener("panzoomend", () => panBy(0, 0));

  let pointerDown;
  viewport.addEventListener("pointerdown", (event) => (pointerDown = event));
  viewport.addEventListener("click", (event) => {
    const button = event.target.closest("[data-cell]");
    const start = event.detail && pointerDown ? pointerDown : event;
    const distance = Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY);
    if (button && distance <= DRAG_THRESHOLD) selectCell(button);
  });
}

function addArrowKeyListener(container) {
  container.addEventListener("keydown", (event) => {
    const button = findNavigationTarget(container, event);
    if (!button) return;
    selectCell(button, true);
    button.focus({ preventScroll: true });
  });
}

function addNavigationListeners() {
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#show=']");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    navigateTo(link.hash);
    getElement("viewer").scrollIntoView();
    const focusTarget = getElement("gallery").querySelector("[aria-current]") ?? getElement("gallery-select");
    focusTarget.focus({ preventScroll: true });
  });
  window.addEventListener("hashchange", () => renderSelection(isSectionFragment() ? selection : parseFragment()));
}

populateGalleryMenus();
for (const field of data.fields) getElement("field-select").add(new Option(field.name, field.index));
addGalleryListeners();
addFieldListeners();
addArrowKeyListener(getElement("gallery"));
addArrowKeyListener(getElement("markers"));
addNavigationListeners();
await new Promise((resolve) => setTimeout(resolve)); // Panzoom sets its initial view in a timeout.
renderSelection(parseFragment());
new ResizeObserver(() => moveCrosshair(selection.cell)).observe(viewport);

// The URL fragment stores the selection, as in #show=flagged&slide=2&cell=17, so links, Back and reload restore it.

/** A fragment such as #models is the anchor of a section, and contains no selection. */
function isSectionFragment() {
  return location.hash !== "" && !location.hash.includes("=");
}

/** The selection { gallery, slideIndex, field, cell } in the URL. `cell` is undefined in a field without cells. */
function parseFragment() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const getItem = (items, key) => (/^\d+$/.test(parameters.get(key)) ? items[parameters.get(key)] : undefined);
  const gallery = findGallery(parameters.get("show")) ?? findGallery(data.defaultGallery);
  const slideIndex = getItem(data.slides, "slide") === undefined ? null : Number(parameters.get("slide"));
  const defaultField = data.fields.find((field) => slideIndex === null || field.slideIndex === slideIndex);
  const requestedField = getItem(data.fields, "field");
  const cell = getItem(data.cells, "cell") ?? (requestedField?.cells ?? getGalleryCells(gallery, slideIndex))[0];
  return { gallery, slideIndex, cell, field: cell?.field ?? requestedField ?? defaultField };
}

function formatFragment({ gallery, slideIndex, field, cell }) {
  const entries = Object.entries({ show: gallery.key, slide: slideIndex, field: field?.index, cell: cell?.index });
  return `#${new URLSearchParams(entries.filter(([, value]) => value !== null && value !== undefined))}`;
}

// Loads the data that Python embedded. All scripts share one module scope, and none of them applies a threshold.

const NONE = -1; // as `cell.class`, a missed cell; as `cell.label`, a false positive

function decodeBase64(base64) {
  return Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
}

async function readData() {
  const compressed = new Blob([decodeBase64(document.getElementById("data").textContent)]);
  return new Response(compressed.stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/** An image of the region `box` (left, top, right, bottom) of a field. The first `getUrl` call decodes `webp`. */
function createLazyImage(webp, box, scale) {
  let url;
  const getUrl = () => (url ??= URL.createObjectURL(new Blob([decodeBase64(webp)], { type: "image/webp" })));
  return { box, scale, getUrl };
}

const data = await readData();
const images = JSON.parse(document.getElementById("images").textContent);
const hasFlags = data.rule.min_abnormal_score !== null;

data.fields.forEach((field, index) => {
  const [scale, webp] = images.fields[index] ?? [];
  Object.assign(field, { index, cells: [], image: webp && createLazyImage(webp, [0, 0, ...field.size], scale) });
});
data.cells.forEach((cell, index) => {
  const [box, webp] = images.crops[index] ?? [];
  Object.assign(cell, { index, field: data.fields[cell.field], crop: webp && createLazyImage(webp, box, 1) });
  cell.field.cells.push(cell);
});

function findGallery(key) {
  return data.galleries.find((gallery) => gallery.key === key);
}

/** The highest-resolution image that contains `cell`, or undefined. */
function getCellImage(cell) {
  return cell.crop ?? cell.field.image;
}

/** The cells of `gallery` on the slide `slideIndex`, or on all slides if that is null. */
function getGalleryCells(gallery, slideIndex) {
  const cells = gallery.cell_indices.map((index) => data.cells[index]);
  return slideIndex === null ? cells : cells.filter((cell) => cell.field.slideIndex === slideIndex);
}

// The detail view of the selected cell: its crop, its threshold decisions and its class scores.

function describeFlag(cell) {
  const threshold = formatScore(data.rule.min_abnormal_score);
  const comparison = `${formatScore(cell.abnormal)} ${cell.flagged ? "≥" : "<"} ${threshold}`;
  return `${cell.flagged ? "Flagged for review" : "Not flagged"}: abnormal score ${comparison}`;
}

function describePresence(cell) {
  const text = `Presence, the sum of its scores: ${formatScore(cell.presence)}`;
  if (cell.marked) return text;
  return cell.presence ? `${text} < ${formatScore(data.rule.min_presence)}` : "No nucleus was predicted for this cell";
}

function describeClass(classId) {
  const { full_name: fullName, grade } = data.classes[classId];
  return [fullName, hasFlags && (grade === "normal" ? "(normal)" : `(${grade}-grade)`)].filter(Boolean).join(" ");
}

function createSummaryLines(cell) {
  const lines = cell.marked ? [createElement("span", {}, describeClass(cell.class))] : [];
  if (cell.marked && hasFlags) {
    lines.push(createElement("span", { className: cell.flagged ? "flag" : "" }, describeFlag(cell)));
  }
  lines.push(createElement("span", {}, describePresence(cell)));
  if (data.hasTruth) {
    const label = cell.label === NONE ? "No labelled cell is here" : `Labelled ${getCellClassName(cell.label)}`;
    const description = cell.label !== NONE && cell.label !== cell.class ? ` ${describeClass(cell.label)}` : "";
    lines.push(createElement("span", {}, createElement("b", {}, label), description));
  }
  return lines;
}

function renderCellDetail(cell) {
  getElement("cell-pane").classList.toggle("empty", !cell);
  if (!cell) {
    getElement("cell-name").replaceChildren("No cell is chosen");
    getElement("cell-summary").replaceChildren("Choose a cell in the gallery, or a mark in a field.");
    return;
  }
  const position = `x ${Math.round(cell.x)}, y ${Math.round(cell.y)}`;
  getElement("cell-image").replaceChildren(createCrop(cell, data.cropSize));
  getElement("cell-caption").textContent = `${position}, ${formatResolution(getCellImage(cell))}`;
  getElement("cell-name").replaceChildren(...createClassCaption(cell));
  getElement("cell-summary").replaceChildren(...createSummaryLines(cell));
  [...getElement("cell-scores").rows].forEach((row, classId) => {
    row.classList.toggle("highlighted", classId === cell.class);
    row.querySelector(".bar span").style.width = formatPercent(cell.scores[classId]);
    row.querySelector(".value").textContent = formatScore(cell.scores[classId]);
  });
}

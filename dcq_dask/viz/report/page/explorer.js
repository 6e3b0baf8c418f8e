// The explorer: the neighbors of the selected variable, as a table and as a radial diagram.

// Select `variable`, and scroll its neighbors into view.
function selectVariable(variable) {
  updateView({variable})
  document.getElementById("neighbors").scrollIntoView({block: "nearest"})
}

// A grid cell that duplicates another is modeled by its representative.
const getSelectedVariable = () => data.representatives[view.variable]

// Return the heading for the selected `variable`, of whose neighbors `shownCount` are listed.
function describeSelection(variable, shownCount) {
  let text = describeVariable(variable)
  if (variable !== view.variable) text = `${labels[view.variable]} is the same place as ${text}`
  if (isModeled(variable)) text += `, in community ${measures.Community[variable]}`
  if (isDifferenceShown()) text += `. ${formatCount(shownCount)} differ, for ${describeDifference()}`
  else if (view.group >= 0) text += `. ${formatCount(shownCount)} are shown, for ${groups[view.group]}`
  else if (shownCount < measures.Edges[variable]) text += `. This page holds ${formatCount(shownCount)} of them`
  return text
}

function showNeighborTable(table) {
  const variable = getSelectedVariable()
  const neighbors = findNeighbors(variable)
  document.getElementById("selection").textContent = describeSelection(variable, neighbors.length)
  const valueHeaders = groups.length ? groups : ["Partial correlation"]
  const intervalHeaders = data.intervals ? ["Bootstrap interval", "In resamples"] : []
  const differenceHeaders = isDifferenceShown() ? [describeDifference()] : []
  const lastHeader = data.isGeographic ? "km" : "Community"
  const headers = ["Neighbour", ...differenceHeaders, ...valueHeaders, ...intervalHeaders, lastHeader]
  table.showItems(headers, neighbors, neighbor => [
    neighbor.variable,
    ...differenceHeaders.map(() => formatValue(neighbor.value)),
    ...edges.values.map(values => formatEdgeValue(values[neighbor.edge])),
    ...formatInterval(neighbor.edge),
    data.isGeographic ? formatDistance(variable, neighbor.variable) : measures.Community[neighbor.variable],
  ])
}

// Draw the neighbors on a circle, clockwise from the strongest. The labels are radial, so that none overlap.
function drawNeighborRing(figure) {
  const variable = getSelectedVariable()
  const neighbors = findNeighbors(variable)
  figure.node.style.visibility = neighbors.length ? "" : "hidden"
  const texts = abbreviateLabels(neighbors.map(neighbor => labels[neighbor.variable]))
  const radius = Math.max(120, 13.5 * neighbors.length / 2 / Math.PI)
  const maxTextWidth = findMax([0, ...texts.map(text => measureTextWidth(text))])
  const diameter = 2 * (radius + 14 + maxTextWidth)
  figure.node.classList.toggle("wide", diameter > 0.6 * figure.node.parentNode.clientWidth)
  const height = neighbors.length ? diameter + 28 : 0
  const title = appendScope(`The neighbours of ${labels[variable]}`, describeSelectedGroup())
  figure.reset(title, Math.max(diameter, figure.availableWidth), height)

  const center = [figure.width / 2, 24 + diameter / 2]
  const maxStrength = Math.abs(neighbors[0]?.value)
  neighbors.forEach((neighbor, index) => {
    const degrees = 360 * index / neighbors.length - 90
    const radians = degrees * Math.PI / 180
    const position = [center[0] + radius * Math.cos(radians), center[1] + radius * Math.sin(radians)]
    neighbor.position = position
    const lineWidth = 0.6 + 5 * Math.abs(neighbor.value) / maxStrength
    const dashes = isSharedEdge(neighbor.edge) ? {} : {"stroke-dasharray": "5 6"}
    figure.addPath(formatLinePath([center, position]), getSignColor(neighbor.value), lineWidth, {opacity: 0.8, ...dashes})
    figure.addShape("circle", {cx: position[0], cy: position[1], r: 4})
    const isLeft = degrees > 90
    const transform = `translate(${position}) rotate(${degrees + 180 * isLeft})`
    figure.addText(isLeft ? -9 : 9, 4, texts[index], {class: "name", transform, "text-anchor": isLeft ? "end" : "start"})
  })
  figure.addShape("circle", {cx: center[0], cy: center[1], r: 8, stroke: "white", "stroke-width": 2})
  if (neighbors.length) {
    figure.addLegend([...getEdgeLegend(), [TEXT_COLOR, `the widest is ${formatValue(maxStrength)}`, "line"]])
    if (isDifferenceShown()) figure.addNote(DIFFERENCE_NOTE)
  }

  figure.hitTest = (x, y) => {
    // Each spoke is extended by 40%, so that it covers the start of its label.
    const getSpokeEnd = ({position}) => position.map((value, axis) => 1.4 * value - 0.4 * center[axis])
    const neighbor = findClosest(neighbors, neighbor => computeSegmentDistance(x, y, center, getSpokeEnd(neighbor)), 7)
    return neighbor && {tooltip: describeEdge(neighbor.edge), variable: neighbor.variable}
  }
}

function setUpExplorer() {
  const parent = document.getElementById("neighbors")
  const table = new VariableTable(parent, "neighbor-table", Infinity)
  table.node.classList.toggle("wide", groups.length > 4)
  setUpSearch()
  document.addEventListener("click", ({target}) => {
    if (target.dataset?.index) selectVariable(+target.dataset.index)
  })
  viewListeners.push(changes => {
    if (["variable", ...GROUP_VIEW_KEYS].some(key => key in changes)) showNeighborTable(table)
  })
  new Figure(parent, "ring", drawNeighborRing, ["variable", ...GROUP_VIEW_KEYS])
}

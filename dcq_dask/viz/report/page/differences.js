// The description of the difference between the two groups in `view.comparedGroups`.

const DIFFERENCE_MEASURE = "Total absolute difference"
const DIFFERENCE_NOTE = "A description, not a test. dcq.compare tests whether the groups differ."

let differingEdges = [] // The result of `rankDifferingEdges` for the current comparison.

// Return the edges whose partial correlations differ between the compared groups, largest difference first.
function rankDifferingEdges() {
  const magnitudes = Float32Array.from(edges.sources, (_, edge) => Math.abs(getEdgeDifference(edge)))
  return range(magnitudes.length).filter(edge => magnitudes[edge]).sort((a, b) => magnitudes[b] - magnitudes[a])
}

// Return, for each variable, the sum of the absolute differences of its edges, or NaN if it is not modeled.
function sumAbsoluteDifferences() {
  const sums = new Float32Array(labels.length)
  edges.sources.forEach((source, edge) => {
    const magnitude = Math.abs(getEdgeDifference(edge))
    sums[source] += magnitude
    sums[edges.targets[edge]] += magnitude
  })
  return sums.map((_, variable) => isModeled(variable) ? sums[data.representatives[variable]] : NaN)
}

// Partition the edges of the compared groups. Return {color, text, members} for each class of edges.
function classifyEdges() {
  const [firstName, secondName] = getComparedNames()
  const [sameSign, oppositeSigns, firstOnly, secondOnly] = [[], [], [], []]
  for (let edge = 0; edge < edges.sources.length; edge++) {
    const [first, second] = getComparedValues(edge)
    if (first && second) (first * second > 0 ? sameSign : oppositeSigns).push(edge)
    else if (first) firstOnly.push(edge)
    else if (second) secondOnly.push(edge)
  }
  return [
    {color: MUTED_COLOR, text: "in both, with the same sign", members: sameSign},
    {color: "#6b4c9a", text: "in both, with opposite signs", members: oppositeSigns},
    {color: "#f28e2b", text: `only in ${firstName}`, members: firstOnly},
    {color: GREEN, text: `only in ${secondName}`, members: secondOnly},
  ]
}

// Draw each edge's partial correlation in the first group against that in the second.
function drawGroupScatter(figure) {
  const names = getComparedNames()
  const values = view.comparedGroups.map(group => edges.values[group])
  const diagonal = findExtent([0, ...values.flatMap(findExtent)]).map(value => [value, value])
  const title = `The partial correlation of each edge, in ${names[0]} and in ${names[1]}`
  const project = setUpChart(figure, title, diagonal, abbreviateLabels(names))
  figure.addPath(formatLinePath(diagonal.map(project)), GRAY, 1, DASHED)

  const getPosition = edge => project(getComparedValues(edge))
  const getPixelIndex = edge => {
    const [x, y] = getPosition(edge)
    return Math.round(y) * figure.width + Math.round(x)
  }
  const drawnEdges = []
  const legend = []
  for (const {color, text, members} of classifyEdges()) {
    // One dot for each pixel limits the size of the figure.
    const distinctEdges = [...new Map(members.map(edge => [getPixelIndex(edge), edge])).values()]
    figure.addPath(formatDotPath(distinctEdges.map(getPosition)), color, 4, {class: "edges", opacity: 0.7})
    for (const edge of distinctEdges) drawnEdges.push(edge)
    legend.push([color, `${text}: ${formatCount(members.length)}`])
  }
  figure.addLegend([...legend, [GRAY, "equal in both", "dashed"]])
  if (edges.sources.length < edges.totalCount) {
    figure.addNote(`Only the ${formatCount(edges.sources.length)} edges that this page holds are counted.`)
  }
  figure.addNote(DIFFERENCE_NOTE)
  figure.hitTest = (x, y) => {
    const edge = findNearestPoint(drawnEdges, getPosition, x, y)
    return edge === undefined ? null : {tooltip: describeEdge(edge)}
  }
}

function showDifferenceTable(table) {
  table.showItems(["Variable", "Neighbour", "Difference", ...getComparedNames()], differingEdges, edge => [
    edges.sources[edge],
    Object.assign(document.createElement("span"), {className: "label", textContent: labels[edges.targets[edge]]}),
    formatValue(getEdgeDifference(edge)),
    ...getComparedValues(edge).map(formatEdgeValue),
  ])
}

// Add two menus of groups to `section`, with a scatter plot and a table of the edges that differ.
// This must precede the figures that read `differingEdges` or `DIFFERENCE_MEASURE`, as listeners run in order.
function setUpDifferences(section) {
  const controls = addElement(section, "div", {className: "controls"})
  const menus = ["Compare", "With"].map((label, side) => addMenu(controls, label, groups, group => {
    // Selecting the other menu's group swaps the two.
    const isSwap = view.comparedGroups.includes(group)
    updateView({comparedGroups: isSwap ? view.comparedGroups.toReversed() : view.comparedGroups.with(side, group)})
  }))
  const columns = addElement(section, "div", {className: "columns"})
  new Figure(columns, "difference", drawGroupScatter, ["comparedGroups"])
  const table = new VariableTable(columns, "differing-edges")
  const showComparison = () => {
    menus.forEach((menu, side) => menu.selectedIndex = view.comparedGroups[side])
    differingEdges = rankDifferingEdges()
    measures[DIFFERENCE_MEASURE] = sumAbsoluteDifferences()
    showDifferenceTable(table)
  }
  viewListeners.push(changes => {
    if ("comparedGroups" in changes) showComparison()
  })
  showComparison()
}

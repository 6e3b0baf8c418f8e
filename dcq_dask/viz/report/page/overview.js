// The overview: a node-link diagram of the whole network, with one disk for each community.

const MAX_OVERVIEW_LABELS = 60

function describeOverview() {
  const {drawnEdges, hasSpanningForest} = data.overview
  if (isDifferenceShown()) return `The edges that differ most are drawn, up to ${formatCount(drawnEdges.length)}.`
  if (drawnEdges.length === edges.totalCount) return "Every variable and edge is drawn. Point at one, or click a variable."
  const counts = `${formatCount(drawnEdges.length)} of the ${formatCount(edges.totalCount)}`
  const forest = hasSpanningForest ? ", and those that keep each connected part whole" : ""
  return `Every variable is drawn, but only ${counts} edges: the strongest${forest}. Click a variable to see its own.`
}

// Label `variables` in order of priority. Skip each label that would overlap another or leave `frame`.
function drawVariableLabels(figure, variables, getPosition, frame) {
  const texts = abbreviateLabels(variables.map(variable => labels[variable]))
  const haloStyle = {class: "name", stroke: "white", "stroke-width": 3, "paint-order": "stroke"}
  const boxes = []
  variables.forEach((variable, index) => {
    const [x, y] = getPosition(variable)
    const box = {left: x + 5, right: x + 7 + measureTextWidth(texts[index]), y}
    const isInside = x > 0 && box.right < frame.width && y > frame.top + 14 && y < frame.top + frame.height
    const overlaps = boxes.some(other => other.left < box.right && box.left < other.right && Math.abs(other.y - y) < 16)
    if (!isInside || overlaps || boxes.length >= MAX_OVERVIEW_LABELS) return
    boxes.push(box)
    figure.addText(box.left, y - 3, texts[index], haloStyle)
  })
}

// Shapes of equal style are merged into one SVG path, as thousands of elements would be slow.
function appendPath(pathsByStyle, style, pathData) {
  pathsByStyle.set(style, (pathsByStyle.get(style) ?? "") + pathData)
}

// Draw `visibleEdges` at five levels of width and opacity. Edges that are not in all groups are dashed.
function drawOverviewEdges(figure, viewport, visibleEdges, getEndpoints) {
  const maxStrength = findMax(Array.from(visibleEdges, edge => Math.abs(getEdgeValue(edge))))
  const pathsByStyle = new Map()
  for (const edge of visibleEdges) {
    const value = getEdgeValue(edge)
    const level = Math.ceil(5 * Math.abs(value) / maxStrength)
    const style = [getSignColor(value), level, isSharedEdge(edge) ? "solid" : "dashed"].join()
    appendPath(pathsByStyle, style, formatLinePath(getEndpoints(edge)))
  }
  const baseOpacity = visibleEdges.length < 300 ? 0.4 : 0.02
  for (const [style, pathData] of pathsByStyle) {
    const [color, level, lineStyle] = style.split(",")
    const attributes = {opacity: baseOpacity + 0.11 * level}
    if (lineStyle === "dashed") attributes["stroke-dasharray"] = "3 4"
    figure.addPath(pathData, color, 0.2 + 0.4 * level, attributes, viewport)
  }
}

// Draw the network, and highlight the selected variable and all its edges.
function drawOverview(figure, panControl) {
  const {x, y, drawnEdges} = data.overview
  const selected = getSelectedVariable()
  const width = figure.availableWidth
  const [[xMin, xLength], [yMin, yLength]] = [x, y].map(findExtent).map(([min, max]) => [min - 1.5, max - min + 3])
  const scale = Math.min(width / xLength, 680 / yLength, 60)
  const zoomedScale = scale * view.zoom
  const frame = {left: 0, top: 24, width, height: scale * yLength}
  const focus = [(x[selected] - xMin) / xLength, (y[selected] - yMin) / yLength]
  const corner = panControl.updateRegion(focus, [scale * xLength, frame.height])
  const xStart = xMin + corner[0] * xLength
  const yStart = yMin + corner[1] * yLength
  const getPosition = variable => [
    (width - scale * xLength) / 2 + zoomedScale * (x[variable] - xStart),
    frame.top + zoomedScale * (y[variable] - yStart),
  ]
  const getEndpoints = edge => [getPosition(edges.sources[edge]), getPosition(edges.targets[edge])]

  figure.reset(appendScope("The network, by community", describeSelectedGroup()), width, frame.top + frame.height + 6)
  const viewport = figure.addViewport(frame)
  const visibleEdges = isDifferenceShown() ? differingEdges.slice(0, drawnEdges.length) : drawnEdges.filter(getEdgeValue)
  drawOverviewEdges(figure, viewport, visibleEdges, getEndpoints)

  const colorMap = makeColorMap("Community")
  const variables = range(labels.length).filter(variable => !Number.isNaN(x[variable]))
  const dotsByColor = new Map()
  for (const variable of variables) {
    const rgb = colorMap.getColor(measures.Community[variable]).join()
    appendPath(dotsByColor, rgb, formatDotPath([getPosition(variable)]))
  }
  const dotSize = clamp(0.9 * zoomedScale, 1.5, 11)
  for (const [rgb, pathData] of dotsByColor) figure.addPath(pathData, `rgb(${rgb})`, dotSize, {}, viewport)

  const neighbors = findNeighbors(selected)
  for (const {edge, value} of neighbors) {
    figure.addPath(formatLinePath(getEndpoints(edge)), getSignColor(value), 1.3, {}, viewport)
  }
  let labeled = variables.toSorted((a, b) => measures.Edges[b] - measures.Edges[a]).slice(0, 400 * view.zoom ** 2)
  if (isModeled(selected)) {
    figure.addPath(formatDotPath([getPosition(selected)]), TEXT_COLOR, 12, {}, viewport)
    labeled = [selected, ...labeled.filter(variable => variable !== selected)]
  }
  drawVariableLabels(figure, labeled, getPosition, frame)
  figure.addLegend(getEdgeLegend())
  if (isModeled(selected)) figure.addLegend([[TEXT_COLOR, `selected: ${labels[selected]}`]])
  colorMap.addLegend(figure)
  if (isDifferenceShown()) figure.addNote(DIFFERENCE_NOTE)
  figure.caption.textContent = describeOverview() + getPanInstructions()

  figure.hitTest = (pointerX, pointerY) => {
    const getDistance = variable => {
      const [pixelX, pixelY] = getPosition(variable)
      return Math.hypot(pixelX - pointerX, pixelY - pointerY)
    }
    const variable = findClosest(variables, getDistance, Math.min(0.6 * zoomedScale + 1, 8))
    if (variable !== undefined) return {tooltip: describeVariable(variable), variable}
    const candidates = [...neighbors.map(neighbor => neighbor.edge), ...visibleEdges]
    const edge = findClosest(candidates, edge => computeSegmentDistance(pointerX, pointerY, ...getEndpoints(edge)), 4)
    return edge === undefined ? null : {tooltip: describeEdge(edge)}
  }
}

// The charts: the degree histogram, model selection curves, convergence, matrix images and factor patterns.

// Convert [x0, y0, x1, y1, ...] to [[x0, y0], [x1, y1], ...], without the points that are not finite.
function toFinitePoints(flat) {
  const points = range(flat.length / 2).map(index => [flat[2 * index], flat[2 * index + 1]])
  return points.filter(([x, y]) => Number.isFinite(x + y))
}

// Return the element of `points` that `project` maps within 10 pixels of (x, y), if there is one.
function findNearestPoint(points, project, x, y) {
  return findClosest(points, point => {
    const [pixelX, pixelY] = project(point)
    return Math.hypot(pixelX - x, pixelY - y)
  }, 10)
}

// Reset `figure` to axes that contain `points`, and return the function from a data point to its pixel position.
function setUpChart(figure, title, points, axisLabels, isLogY = false) {
  const frame = {left: 66, top: 26, width: figure.availableWidth - 80, height: 220}
  figure.reset(title, figure.availableWidth, 286)
  const applyScale = ([x, y]) => [x, isLogY ? Math.log10(y) : y]
  const [[xMin, xMax], [yMin, yMax]] = [0, 1].map(axis => {
    const [min, max] = findExtent(points.map(point => applyScale(point)[axis]))
    const margin = 0.05 * (max - min) || 0.5
    return [min - margin, max + margin]
  })
  const toPixelX = x => frame.left + (x - xMin) / (xMax - xMin) * frame.width
  const toPixelY = y => frame.top + (yMax - y) / (yMax - yMin) * frame.height
  const formatTickY = y => isLogY ? (10 ** y).toExponential(y % 1 ? 1 : 0) : y
  const xTicks = computeTicks(xMin, xMax, frame.width / 70).map(x => [toPixelX(x), x])
  const yTicks = computeTicks(yMin, yMax, 6).map(y => [toPixelY(y), formatTickY(y)])
  figure.addAxes(frame, {label: axisLabels[0], ticks: xTicks}, {label: axisLabels[1], ticks: yTicks})
  const project = point => {
    const [x, y] = applyScale(point)
    return [toPixelX(x), toPixelY(y)]
  }
  figure.hitTest = (x, y) => {
    const point = findNearestPoint(points, project, x, y)
    return point && {tooltip: axisLabels.map((label, axis) => `${label}: ${formatValue(point[axis])}`).join("\n")}
  }
  return project
}

// Draw a histogram of at most 50 bins. Duplicates of another variable are not counted.
function drawDegreeHistogram(figure) {
  const degrees = measures.Edges.filter((degree, variable) => degree >= 0 && data.representatives[variable] === variable)
  const maxDegree = findMax(degrees)
  const binWidth = Math.floor(maxDegree / 50) + 1
  const counts = range(Math.floor(maxDegree / binWidth) + 1).fill(0)
  for (const degree of degrees) counts[Math.floor(degree / binWidth)]++
  const bars = counts.map((count, bin) => [bin * binWidth + (binWidth - 1) / 2, count])
  const baseline = [[-0.5, 0], [counts.length * binWidth - 0.5, 0]]
  const title = appendScope("How many edges each variable has")
  const project = setUpChart(figure, title, [...baseline, ...bars], ["Edges", "Variables"])
  const pathData = bars.map(([x, y]) => formatLinePath([project([x, 0]), project([x, y])])).join("")
  const barWidth = 0.85 * (project([binWidth, 0])[0] - project([0, 0])[0])
  figure.addPath(pathData, BLUE, barWidth, {"stroke-linecap": "butt"})
}

// Draw the score of each evaluated penalty value, with a vertical line at the selected one.
function drawSelectionCurve(figure, curve) {
  const {name, measure, selected} = curve
  const points = toFinitePoints(curve.points)
  if (!points.length) return
  const selectedLine = findExtent(points.map(([, score]) => score)).map(score => [selected, score])
  const title = appendScope(`${name}: the values that were tried`)
  const project = setUpChart(figure, title, [...points, ...selectedLine], [name, measure])
  figure.addPath(formatLinePath(selectedLine.map(project)), GREEN, 2, DASHED)
  figure.addPath(formatDotPath(points.map(project)), BLUE, 7)
  figure.addLegend([[BLUE, "tried"], [GREEN, `chosen: ${+selected.toPrecision(6)}`, "dashed"]])
}

// Draw the estimated duality gap against time, with the target gap and any certified gap.
function drawConvergence(figure) {
  const {certificate, targetGap} = data.convergence
  const estimates = toFinitePoints(data.convergence.estimates).filter(([, gap]) => gap > 0)
  const points = certificate ? [...estimates, certificate] : estimates
  const targetLine = findExtent(points.map(([seconds]) => seconds)).map(seconds => [seconds, targetGap])
  const title = appendScope("Duality gap, of all components together")
  const project = setUpChart(figure, title, [...points, ...targetLine], ["Seconds since the start", "Gap"], true)
  figure.addPath(formatLinePath(targetLine.map(project)), RED, 1.5, DASHED)
  figure.addPath(formatLinePath(estimates.map(project)), BLUE, 2)
  const legend = [[BLUE, "estimate", "line"], [RED, "tolerance", "dashed"]]
  if (certificate) {
    figure.addPath(formatDotPath([project(certificate)]), GREEN, 11)
    legend.push([GREEN, `proven: ${certificate[1].toExponential(2)}`])
  }
  figure.addLegend(legend)
}

// Draw `strengths`, a flattened square image of absolute partial correlations.
function drawMatrix(figure, title, strengths) {
  const pixelCount = Math.sqrt(strengths.length)
  const sideLength = Math.min(figure.availableWidth, 420)
  const stops = ["#c6dbef", "#08306b"]
  const maxStrength = Math.min(findMax(strengths), 0.3)
  const getColor = makeColorScale(stops, 0, maxStrength)
  figure.reset(title, figure.availableWidth, sideLength + 28)
  const imageUrl = renderBitmap(pixelCount, pixelCount, index => strengths[index] ? getColor(strengths[index]) : null)
  figure.addImage(imageUrl, 0, 24, sideLength, sideLength)
  figure.addShape("rect", {y: 24, width: sideLength, height: sideLength, fill: "none", stroke: BORDER_COLOR})
  figure.addColorBar(stops, 0, maxStrength, "The strongest partial correlation in each pixel")
  figure.caption.textContent = "The variables are in the order of the solver's blocks, which are not communities."
}

// Draw the standardized pattern of the factor `name` against the rank in `variables`, which are sorted by it.
function drawPattern(figure, name, variables) {
  const points = variables.map((variable, rank) => [rank + 1, measures[name][variable]])
  const title = `${describeMeasure(name)} of all ${formatCount(variables.length)} variables`
  const project = setUpChart(figure, title, [[1, 0], ...points], ["Variables, in order", "Standardized pattern"])
  for (const sign of [1, -1]) {
    const signedPoints = points.filter(([, value]) => sign * value > 0)
    figure.addPath(formatDotPath(signedPoints.map(project)), getSignColor(sign), 5)
  }
  figure.addLegend([[RED, "positive"], [BLUE, "negative"]])
  figure.hitTest = (x, y) => {
    const point = findNearestPoint(points, project, x, y)
    return point && {tooltip: `${labels[variables[point[0] - 1]]}: ${formatValue(point[1])}`}
  }
}

// Add a menu of factors to `section`, with a chart and a table of the selected factor's pattern.
function setUpFactors(section) {
  const names = Object.keys(measures).filter(isFactor)
  const controls = addElement(section, "div", {className: "controls"})
  const columns = addElement(section, "div", {className: "columns"})
  const table = new VariableTable(columns, "patterns")
  let name, variables
  const figure = new Figure(columns, "factor", figure => drawPattern(figure, name, variables))
  const showFactor = index => {
    name = names[index]
    const values = measures[name]
    variables = range(labels.length).filter(isModeled).sort((a, b) => values[b] - values[a])
    const byMagnitude = variables.toSorted((a, b) => Math.abs(values[b]) - Math.abs(values[a]))
    table.showItems(["Variable", "Standardized pattern", `pattern_${index + 1}`], byMagnitude, variable =>
      [variable, formatValue(values[variable]), formatValue(values[variable] * data.scales[variable])])
    figure.draw()
  }
  addMenu(controls, "Factor", names, showFactor)
  showFactor(0)
}

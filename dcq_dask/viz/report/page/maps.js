// The maps: one for each gridded field or view of a scan. A click on a cell shows its neighbors.

const ARC_SEGMENTS = 24
const MIN_MAP_SIDE = 120 // In pixels. A shorter axis is stretched, unless the map is geographic.

// Format an angle as its magnitude and a hemisphere letter. Multiples of 180 degrees have no letter.
function formatAngle(degrees, positiveLetter, negativeLetter) {
  const letter = degrees > 0 ? positiveLetter : negativeLetter
  return `${+Math.abs(degrees).toFixed(4)}°${degrees % 180 ? letter : ""}`
}

const formatLongitude = degrees => formatAngle(180 - ((180 - degrees) % 360 + 360) % 360, "E", "W")
const formatLatitude = degrees => formatAngle(degrees, "N", "S")

// One map. It takes the properties of `spec`, which `build_map_specs` in maps.py creates.
class MapView {
  constructor(parent, spec, id) {
    Object.assign(this, spec, {layer: 0})
    const viewKeys = ["measure", "zoom", "showLongEdges", ...GROUP_VIEW_KEYS]
    this.figure = new Figure(parent, id, figure => this.draw(figure), viewKeys)
    this.panControl = new PanControl(this.figure)
    this.figure.node.classList.toggle("wide", !this.isScan && (this.aspectRatio > 1.3 || data.maps.length === 1))
    if (this.layerNames.length > 1) {
      const label = this.isScan ? "Slice" : "Level"
      this.layerMenu = addMenu(this.figure.controls, label, this.layerNames, layer => this.showLayer(layer))
    }
    viewListeners.push(changes => {
      if ("variable" in changes) this.showLayer(this.getLayer(view.variable) ?? this.layer)
    })
  }

  showLayer(layer) {
    this.layer = layer
    if (this.layerMenu) this.layerMenu.selectedIndex = layer
    this.figure.draw()
  }

  // Return the layer of `variable`, or undefined if it belongs to another field.
  getLayer(variable) {
    return this.variableLayers[variable - this.firstVariable]
  }

  // Return [x, y] of `variable` in map coordinates, or NaNs if it belongs to another field.
  getCoordinates(variable) {
    const point = this.variablePoints[variable - this.firstVariable]
    return point === undefined ? [NaN, NaN] : [this.x[point], this.y[point]]
  }

  hasVariable(variable) {
    return !Number.isNaN(this.getCoordinates(variable)[0])
  }

  // Return the great-circle arc of `edge` as [longitude, latitude] points, with NaNs where it wraps around the map.
  computeArc(edge) {
    const source = getUnitVector(edges.sources[edge])
    const target = getUnitVector(edges.targets[edge])
    const west = this.bounds[0]
    const points = []
    for (const step of range(ARC_SEGMENTS + 1)) {
      const [x, y, z] = source.map((start, axis) => start + step / ARC_SEGMENTS * (target[axis] - start))
      const longitude = (Math.atan2(y, x) * 180 / Math.PI - west + 720) % 360 + west
      if (Math.abs(longitude - points.at(-1)?.[0]) > 180) points.push([NaN, NaN])
      points.push([longitude, Math.atan2(z, Math.hypot(x, y)) * 180 / Math.PI])
    }
    return points
  }

  // Return a function from a raster pixel (row, column) to its variable in the current layer, or to -1.
  makePixelLookup() {
    const pointVariables = new Int32Array(this.x.length).fill(-1)
    this.variablePoints.forEach((point, index) => {
      if (this.variableLayers[index] === this.layer) pointVariables[point] = this.firstVariable + index
    })
    return (row, column) => pointVariables[this.pixelPoints[row * this.shape[1] + column]] ?? -1
  }

  // Return the data URL of the current layer, colored by the selected measure.
  renderLayer(getPixelVariable, colorMap) {
    const [rowCount, columnCount] = this.shape
    return renderBitmap(columnCount, rowCount, index => {
      const row = rowCount - 1 - Math.floor(index / columnCount) // Row 0 of the raster is at the bottom.
      const value = measures[view.measure][getPixelVariable(row, index % columnCount)] ?? NaN
      return Number.isNaN(value) ? null : colorMap.getColor(value)
    })
  }

  // Draw the long edges that have an endpoint on this map, if they are enabled. Return {edge, points} for each.
  drawLongEdges(viewport, project) {
    if (!view.showLongEdges) return []
    const isOnMap = edge => this.hasVariable(edges.sources[edge]) || this.hasVariable(edges.targets[edge])
    const visibleEdges = data.longEdges.drawnEdges.filter(getEdgeValue).filter(isOnMap)
    const arcs = Array.from(visibleEdges, edge => ({edge, points: this.computeArc(edge).map(project)}))
    for (const {edge, points} of arcs) {
      this.figure.addPath(formatLinePath(points), getSignColor(getEdgeValue(edge)), 1.5, {opacity: 0.8}, viewport)
    }
    return arcs
  }

  // Draw a cross at the selected variable and a circle at each neighbor. Return the neighbors on this map.
  drawSelection(viewport, project) {
    const allNeighbors = findNeighbors(getSelectedVariable())
    const maxStrength = Math.abs(allNeighbors[0]?.value)
    const neighbors = allNeighbors.filter(({variable}) => this.hasVariable(variable))
    for (const {variable, value} of neighbors.toReversed()) {
      const [cx, cy] = project(this.getCoordinates(variable))
      const r = 2.5 + 4 * Math.abs(value) / maxStrength
      const color = getSignColor(value)
      const [fill, stroke] = this.getLayer(variable) === this.layer ? [color, "white"] : ["none", color]
      this.figure.addShape("circle", {class: "neighbor", cx, cy, r, fill, stroke}, viewport)
    }
    if (this.hasVariable(view.variable)) {
      const [x, y] = project(this.getCoordinates(view.variable))
      const cross = formatCrossPath(x, y)
      this.figure.addPath(cross, "white", 5, {}, viewport)
      this.figure.addPath(cross, TEXT_COLOR, 2, {}, viewport)
    }
    return neighbors
  }

  // Return {label, ticks} for the range [start, start + length] of `axis`, which is 0 for x and 1 for y.
  buildAxis(axis, start, length, tickCount, project) {
    const toPixel = value => project([value, value])[axis]
    if (!this.isGeographic) {
      const values = computeTicks(start, start + length, tickCount)
      return {label: this.axisLabels[axis], ticks: values.map(value => [toPixel(value), value])}
    }
    const formatTick = axis === 0 ? formatLongitude : formatLatitude
    const values = computeTicks(start, start + length, tickCount, [1, 3, 6, 10])
    return {label: "", ticks: values.map(value => [toPixel(value), formatTick(value)])}
  }

  // Return the frame of the map in pixels. `stretch` is its vertical scale over its horizontal scale.
  computeFrame() {
    const trueWidth = Math.min(this.figure.availableWidth - 75, (this.isScan ? 380 : 600) * this.aspectRatio)
    const minSide = this.isGeographic ? 12 : MIN_MAP_SIDE
    const width = Math.max(trueWidth, minSide)
    const height = Math.max(trueWidth / this.aspectRatio, minSide)
    return {left: 62, top: 26, width, height, stretch: this.aspectRatio * height / width}
  }

  // Return {variable, position} for each station of the current layer within `frame`, or none for a grid.
  findVisibleStations(frame, project) {
    if (!this.isScattered) return []
    const isVisible = ({position: [x, y]}) =>
      x >= frame.left && x <= frame.left + frame.width && y >= frame.top && y <= frame.top + frame.height
    return Array.from(this.variablePoints, (_, index) => this.firstVariable + index)
      .filter(variable => this.getLayer(variable) === this.layer)
      .map(variable => ({variable, position: project(this.getCoordinates(variable))}))
      .filter(isVisible)
  }

  // Append the legend of everything that is drawn over the measure, and the notes that a saved file needs.
  drawKey(frame, hasMarkers, hasLongEdges) {
    const {figure} = this
    const isOnMap = this.hasVariable(view.variable)
    const selection = `selected${isOnMap ? "" : ", not on this map"}: ${labels[view.variable]}`
    const legend = [[isOnMap ? TEXT_COLOR : "none", selection, "cross"]]
    legend.push(...getSignLegend(undefined, sign => `neighbour, ${sign}`))
    if (this.layerNames.length > 1) {
      legend.push([RED, `neighbour in another ${this.isScan ? "slice" : "level"}`, "hollow"])
    }
    if (hasMarkers) legend.push([MUTED_COLOR, "station, filled if it is modelled", "square"])
    if (hasLongEdges) {
      const minLength = formatCount(Math.round(data.longEdges.minLength))
      legend.push(...getSignLegend("line", sign => `edge over ${minLength} km, ${sign}`))
    }
    figure.addLegend(legend)
    const factor = Math.max(frame.stretch, 1 / frame.stretch)
    if (factor > 1.05) {
      figure.addNote(`The ${frame.stretch > 1 ? "vertical" : "horizontal"} axis is stretched ${factor.toFixed(1)} times.`)
    }
    if (isDifferenceShown() || view.measure === DIFFERENCE_MEASURE) figure.addNote(DIFFERENCE_NOTE)
  }

  formatTitle() {
    const title = [describeMeasure(view.measure), this.title, this.layerNames[this.layer]].filter(Boolean).join(", ")
    return groups.length ? `${title}. Neighbours: ${describeSelectedGroup()}` : title
  }

  draw(figure) {
    const [left, bottom, xLength, yLength] = this.bounds
    const frame = this.computeFrame()
    const {width} = frame
    const [xFocus, yFocus] = this.getCoordinates(view.variable)
    const focus = [(xFocus - left) / xLength, 1 - (yFocus - bottom) / yLength]
    const corner = this.panControl.updateRegion(focus, [width, frame.height])
    const xVisible = xLength / view.zoom
    const yVisible = yLength / view.zoom
    const xStart = left + corner[0] * xLength
    const yStart = bottom + (1 - corner[1]) * yLength - yVisible
    const project = ([x, y]) => [
      frame.left + (x - xStart) / xVisible * width,
      frame.top + (1 - (y - yStart) / yVisible) * frame.height,
    ]
    figure.reset(this.formatTitle(), figure.availableWidth, frame.top + frame.height + (this.isGeographic ? 24 : 40))

    const colorMap = makeColorMap(view.measure)
    const getPixelVariable = this.makePixelLookup()
    const viewport = figure.addViewport(frame)
    const stations = this.findVisibleStations(frame, project)
    const hasMarkers = this.isScattered && stations.length <= MAX_STATION_MARKERS
    if (hasMarkers) drawStationMarkers(figure, viewport, frame, stations, colorMap)
    else {
      const imageUrl = this.renderLayer(getPixelVariable, colorMap)
      figure.addImage(imageUrl, ...project([left, bottom + yLength]), width * view.zoom, frame.height * view.zoom, viewport)
    }
    if (this.coastlines) {
      const [longitudes, latitudes] = this.coastlines
      const points = Array.from(longitudes, (longitude, index) => project([longitude, latitudes[index]]))
      figure.addPath(formatLinePath(points), TEXT_COLOR, 0.7, {}, viewport)
    }
    const arcs = this.drawLongEdges(viewport, project)
    const neighbors = this.drawSelection(viewport, project)

    const xAxis = this.buildAxis(0, xStart, xVisible, Math.max(width / 70, 2), project)
    const yAxis = this.buildAxis(1, yStart, yVisible, Math.max(frame.height / 60, 2), project)
    figure.addAxes(frame, xAxis, yAxis)
    colorMap.addLegend(figure)
    this.drawKey(frame, hasMarkers, arcs.length > 0)
    figure.caption.textContent = this.formatCaption() + getPanInstructions()

    figure.hitTest = (x, y) => {
      const xFraction = (x - frame.left) / width
      const yFraction = 1 - (y - frame.top) / frame.height
      if (xFraction < 0 || xFraction >= 1 || yFraction < 0 || yFraction >= 1) return null
      const row = Math.floor((yStart + yFraction * yVisible - bottom) / yLength * this.shape[0])
      const column = Math.floor((xStart + xFraction * xVisible - left) / xLength * this.shape[1])
      const variable = this.isScattered ? findStationVariable(stations, [x, y]) : getPixelVariable(row, column)
      const getArcDistance = ({points}) =>
        findMin(points.slice(1).map((end, index) => computeSegmentDistance(x, y, points[index], end)))
      const hit = findClosest(arcs, getArcDistance, 3) ?? neighbors.find(neighbor => neighbor.variable === variable)
      if (hit) return {tooltip: describeEdge(hit.edge), variable: variable < 0 ? undefined : variable}
      if (variable < 0) return null
      let tooltip = describeVariable(variable)
      if (isModeled(variable) && view.measure !== "Edges") {
        tooltip += `\n${view.measure}: ${formatValue(measures[view.measure][variable])}`
      }
      return {tooltip, variable}
    }
  }

  formatCaption() {
    let instructions = "Click a cell to see its neighbours. Blank cells are not modelled."
    if (this.isScattered) instructions = "Click a station to see its neighbours. Where stations coincide, click again for the next."
    if (!this.isGeographic) return instructions
    instructions += " Coastlines: Natural Earth."
    if (!view.showLongEdges) return instructions
    const {drawnEdges, count, minLength} = data.longEdges
    return `${drawnEdges.length} of the ${formatCount(count)} edges over ${formatCount(Math.round(minLength))} km are ` +
      `drawn, strongest first. A long edge is not by itself evidence of a teleconnection. ${instructions}`
  }
}

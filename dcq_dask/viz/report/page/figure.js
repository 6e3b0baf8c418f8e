// Drawing primitives: DOM helpers, color scales and the `Figure` class.
// User text is inserted only as text nodes, never as HTML.

const TEXT_COLOR = "#1f2933"
const MUTED_COLOR = "#616e7c"
const BORDER_COLOR = "#e4e7eb"
const GRAY = "#b8c0c8"
const RED = "#c2413b"
const BLUE = "#2563a8"
const GREEN = "#2f8f6b"
const FONT = "Helvetica, Arial, sans-serif"
const CATEGORICAL_PALETTE = ["#4e79a7", "#f28e2b", "#59a14f", "#b07aa1", "#edc948", "#76b7b2", "#e15759", "#9c755f",
  "#ff9da7", "#499894", "#86bc25", "#6b4c9a", "#a0cbe8", "#b6992d", "#d37295", "#17456b", "#ffbe7d", "#1d5c2b",
  "#d4a6c8", "#7a1f1f", "#8cd17d", "#00a2e8", "#f1e08c", "#5c4033", "#c71585", "#2ee6c8", "#b35900", "#9999ff",
  "#556b00", "#d7b5a6", "#3d0066", "#ff5500"]
const SEQUENTIAL_PALETTE = ["#f7fcd0", "#a1dab4", "#41b6c4", "#2c7fb8", "#253494"]
const DIVERGING_PALETTE = [BLUE, "#92c5de", "#f7f7f7", "#f4a582", RED]
const DASHED = {"stroke-dasharray": "4 4"}
const LINE_HEIGHT = 18
const PNG_SCALE = 4
const MAX_PNG_WIDTH = 8000

const getSignColor = value => value > 0 ? RED : BLUE

// Convert "#rrggbb" to [red, green, blue].
const parseColor = color => [1, 3, 5].map(start => parseInt(color.slice(start, start + 2), 16))

// Return the legend entries of the two signs of `getEdgeValue`. `formatText` maps a sign's name to its text.
function getSignLegend(symbol, formatText = name => name) {
  const names = isDifferenceShown() ? getComparedNames().map(name => `higher in ${name}`) : ["positive", "negative"]
  return [RED, BLUE].map((color, index) => [color, formatText(names[index]), symbol])
}

function getEdgeLegend() {
  const entries = getSignLegend("line")
  if (groups.length) entries.push([MUTED_COLOR, "not in all groups", "dashed"])
  return entries
}

// Append a new HTML element to `parent`, and return it.
function addElement(parent, tag, properties = {}, ...children) {
  const node = parent.appendChild(Object.assign(document.createElement(tag), properties))
  node.append(...children)
  return node
}

// Append a button that selects `variable`, and return it. `setUpExplorer` handles the clicks of all such buttons.
function addVariableButton(parent, variable) {
  const button = addElement(parent, "button", {className: "variable"}, labels[variable])
  button.dataset.index = variable
  return button
}

// Append a labeled <select>, and return it. `handleChange` receives the index of the selected option.
function addMenu(parent, label, options, handleChange) {
  const labelElement = addElement(parent, "label", {}, `${label} `)
  const select = addElement(labelElement, "select", {ariaLabel: label})
  for (const option of options) addElement(select, "option", {}, option)
  select.addEventListener("change", () => handleChange(select.selectedIndex))
  return select
}

function setAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value)
}

const measuringContext = document.createElement("canvas").getContext("2d")

function measureTextWidth(text, fontStyle = "12px") {
  measuringContext.font = `${fontStyle} ${FONT}`
  return measuringContext.measureText(text).width
}

// Split `text` at spaces into lines of at most `width` pixels. A longer word is split between characters.
function wrapText(text, width, fontStyle) {
  const fits = line => measureTextWidth(line.trimEnd(), fontStyle) <= width
  const lines = [""]
  for (const token of text.split(/(?<= )/).flatMap(word => fits(word) ? [word] : [...word])) {
    if (lines.at(-1) && !fits(lines.at(-1) + token)) lines.push(token)
    else lines[lines.length - 1] += token
  }
  return lines
}

// Replace the middle of each long label with an ellipsis, unless that would make two labels equal.
function abbreviateLabels(texts) {
  const abbreviations = texts.map(text => text.length > 36 ? `${text.slice(0, 15)}…${text.slice(-20)}` : text)
  return new Set(abbreviations).size === new Set(texts).size ? abbreviations : texts
}

// Return a function from a value in [min, max] to [red, green, blue], interpolated between the colors `stops`.
function makeColorScale(stops, min, max) {
  const colors = stops.map(parseColor)
  return value => {
    const position = clamp((value - min) / (max - min), 0, 1) * (stops.length - 1)
    const index = Math.min(Math.floor(position), stops.length - 2)
    return colors[index].map((start, channel) => start + (position - index) * (colors[index + 1][channel] - start))
  }
}

// Return the data URL of an image. `getColor` maps a row-major pixel index to [red, green, blue],
// or to null for a transparent pixel.
function renderBitmap(width, height, getColor) {
  const canvas = Object.assign(document.createElement("canvas"), {width, height})
  const pixels = new ImageData(width, height)
  for (let index = 0; index < width * height; index++) {
    const color = getColor(index)
    if (color) pixels.data.set([...color, 255], 4 * index)
  }
  canvas.getContext("2d").putImageData(pixels, 0, 0)
  return canvas.toDataURL()
}

// Return about `count` ticks in [min, max]. Their step is a power of ten times one of the `mantissas`.
function computeTicks(min, max, count, mantissas = [1, 2, 5, 10]) {
  const minStep = (max - min) / count
  const power = 10 ** Math.floor(Math.log10(minStep))
  const step = power * mantissas.find(mantissa => mantissa * power >= minStep)
  const first = Math.ceil(min / step)
  const last = Math.floor(max / step)
  return range(last - first + 1).map(index => +((first + index) * step).toPrecision(12))
}

// Return the distance from (x, y) to the line segment between (x0, y0) and (x1, y1).
function computeSegmentDistance(x, y, [x0, y0], [x1, y1]) {
  const squaredLength = (x1 - x0) ** 2 + (y1 - y0) ** 2 || 1
  const fraction = clamp(((x - x0) * (x1 - x0) + (y - y0) * (y1 - y0)) / squaredLength, 0, 1)
  return Math.hypot(x - x0 - fraction * (x1 - x0), y - y0 - fraction * (y1 - y0))
}

// Return the item that minimizes `getDistance`, or undefined if no distance is below `maxDistance`.
function findClosest(items, getDistance, maxDistance) {
  let closest
  let minDistance = maxDistance
  for (const item of items) {
    const distance = getDistance(item)
    if (distance < minDistance) {
      closest = item
      minDistance = distance
    }
  }
  return closest
}

// Return the SVG path data of a polyline, which is interrupted at each point with a NaN coordinate.
function formatLinePath(points) {
  return points.map(([x, y], index) => {
    if (Number.isNaN(x + y)) return ""
    const command = index && !Number.isNaN(points[index - 1][0]) ? "L" : "M"
    return `${command}${x.toFixed(1)} ${y.toFixed(1)}`
  }).join("")
}

// Return the SVG path data of zero-length segments, which round line caps render as dots.
const formatDotPath = points => points.map(point => `${formatLinePath([point])}h0`).join("")

const formatCrossPath = (x, y) => `M${x - 6} ${y}h12m-6 -6v12`

// A <figure> with one SVG image. The title and the legend are inside the SVG, so that a saved file has them.
// Coordinates are in pixels from the top left corner.
class Figure {
  // `draw` receives the figure. It is called whenever the window's width or one of the `viewKeys` of `view` changes.
  constructor(parent, id, draw, viewKeys = []) {
    this.node = addElement(parent, "figure", {id})
    this.controls = addElement(this.node, "div")
    this.svg = this.node.appendChild(document.createElementNS("http://www.w3.org/2000/svg", "svg"))
    const footer = addElement(this.node, "figcaption")
    this.caption = addElement(footer, "p")
    for (const format of ["SVG", "PNG"]) {
      addElement(footer, "button", {}, `Save ${format}`).addEventListener("click", () => this.save(format))
    }
    // `draw` may replace this with a function from (x, y) to {tooltip, variable}. A click selects any `variable`.
    this.hitTest = () => null
    this.svg.addEventListener("pointermove", event => this.updateTooltip(event))
    this.svg.addEventListener("pointerleave", () => document.getElementById("tooltip").hidden = true)
    this.svg.addEventListener("click", event => {
      const variable = this.findPointerTarget(event)?.variable
      if (variable !== undefined) updateView({variable})
    })
    this.draw = () => draw(this)
    viewListeners.push(changes => {
      if (["width", ...viewKeys].some(key => key in changes)) this.draw()
    })
  }

  get availableWidth() { return this.node.clientWidth }

  // Clear the SVG, set its size, and draw the background and the title. A title of several lines extends the
  // SVG upward, to negative y, so that the content's coordinates do not depend on it.
  reset(title, width, height) {
    const lines = wrapText(title, width - 4, "bold 14px")
    Object.assign(this, {width, height, top: LINE_HEIGHT * (1 - lines.length)})
    this.svg.replaceChildren()
    setAttributes(this.svg, {"font-family": FONT, "font-size": 12, fill: TEXT_COLOR, role: "img", "aria-label": title})
    this.addShape("rect", {y: this.top, width: "100%", height: "100%", fill: "white"})
    this.addTextLines(0, this.top + 15, lines, {class: "title", "font-size": 14, "font-weight": "bold"})
    this.increaseHeight(0)
  }

  get totalHeight() { return this.height - this.top }

  increaseHeight(increment) {
    this.height += increment
    const {width, top, totalHeight} = this
    setAttributes(this.svg, {width, height: totalHeight, viewBox: `0 ${top} ${width} ${totalHeight}`})
  }

  // Append a new SVG element to `parent`, and return it.
  addShape(tag, attributes, parent = this.svg) {
    const node = document.createElementNS(this.svg.namespaceURI, tag)
    setAttributes(node, attributes)
    return parent.appendChild(node)
  }

  addText(x, y, text, attributes = {}) {
    this.addShape("text", {x, y, ...attributes}).textContent = text
  }

  // Append one text element of several `lines`, the first of which has its baseline at `y`.
  addTextLines(x, y, lines, attributes) {
    const text = this.addShape("text", attributes)
    lines.forEach((line, index) => this.addShape("tspan", {x, y: y + index * LINE_HEIGHT}, text).textContent = line)
  }

  addPath(pathData, stroke, width = 1, attributes = {}, parent = this.svg) {
    const defaults = {d: pathData, stroke, "stroke-width": width, fill: "none", "stroke-linecap": "round"}
    this.addShape("path", {...defaults, ...attributes}, parent)
  }

  // Return a nested <svg> that has the figure's coordinates, and clips its children to the given frame.
  addViewport({left, top, width, height}) {
    return this.addShape("svg", {x: left, y: top, width, height, viewBox: `${left} ${top} ${width} ${height}`})
  }

  addImage(href, x, y, width, height, parent = this.svg) {
    const rendering = {preserveAspectRatio: "none", style: "image-rendering:pixelated"}
    this.addShape("image", {href, x, y, width, height, ...rendering}, parent)
  }

  // Draw a frame with its axes. Each axis is {label, ticks}, and each tick is [pixel position, text].
  addAxes({left, top, width, height}, xAxis, yAxis) {
    this.addShape("rect", {x: left, y: top, width, height, fill: "none", stroke: BORDER_COLOR})
    const centered = {"text-anchor": "middle", fill: MUTED_COLOR}
    for (const [x, text] of xAxis.ticks) this.addText(x, top + height + 15, text, centered)
    for (const [y, text] of yAxis.ticks) this.addText(left - 5, y + 4, text, {"text-anchor": "end", fill: MUTED_COLOR})
    this.addText(left + width / 2, top + height + 32, xAxis.label, centered)
    this.addText(-top - height / 2, 11, yAxis.label, {...centered, transform: "rotate(-90)"})
  }

  // Append legend rows below the content, so that they cover nothing. Each entry is [color, text, symbol],
  // where `symbol` is "line", "dashed", "cross", "hollow", "square", or absent for a dot.
  addLegend(entries) {
    let x = Infinity
    for (const [color, text, symbol] of entries) {
      const textWidth = measureTextWidth(text)
      if (x + textWidth + 24 > this.width) {
        x = 0
        this.increaseHeight(LINE_HEIGHT)
      }
      const y = this.height - 7
      this.addLegendSymbol(x + 9, y, color, symbol)
      const lines = wrapText(text, this.width - 24)
      this.addTextLines(x + 22, y + 4, lines, {class: "key"})
      this.increaseHeight(LINE_HEIGHT * (lines.length - 1))
      x += textWidth + 38
    }
  }

  addLegendSymbol(x, y, color, symbol) {
    if (symbol === "cross") this.addPath(formatCrossPath(x, y), color, 2)
    else if (symbol === "hollow") this.addShape("circle", {cx: x, cy: y, r: 4.5, fill: "none", stroke: color})
    else if (symbol === "square") this.addShape("rect", {x: x - 4, y: y - 4, width: 8, height: 8, fill: "none", stroke: color})
    else if (symbol) this.addPath(`M${x - 8} ${y}h16`, color, 2, symbol === "dashed" ? DASHED : {})
    else this.addShape("circle", {cx: x, cy: y, r: 5, fill: color})
  }

  // Append a remark below the content. Unlike the caption, it is part of a saved file.
  addNote(text) {
    const lines = wrapText(text, this.width)
    this.addTextLines(0, this.height + 14, lines, {class: "note", fill: MUTED_COLOR})
    this.increaseHeight(LINE_HEIGHT * lines.length)
  }

  // Append a color bar from `min` to `max` below the content.
  addColorBar(stops, min, max, label) {
    const width = Math.min(260, this.width - 40)
    this.increaseHeight(48)
    this.addText(20, this.height - 34, label, {class: "key"})
    this.addImage(renderBitmap(256, 1, makeColorScale(stops, 0, 255)), 20, this.height - 28, width, 10)
    for (const tick of computeTicks(min, max, 5)) {
      const x = 20 + width * (tick - min) / (max - min)
      this.addText(x, this.height - 4, tick, {"text-anchor": "middle", fill: MUTED_COLOR})
    }
  }

  // Return the result of `hitTest` at the position of a pointer event.
  findPointerTarget(event) {
    const {x, y} = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.svg.getScreenCTM().inverse())
    return this.hitTest(x, y)
  }

  updateTooltip(event) {
    const target = this.findPointerTarget(event)
    const tooltip = document.getElementById("tooltip")
    this.svg.style.cursor = target?.variable === undefined ? "" : "pointer"
    Object.assign(tooltip, {hidden: !target, textContent: target?.tooltip})
    tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`
    tooltip.style.top = `${event.clientY + 14}px`
  }

  // Download the figure. `format` is "SVG" or "PNG".
  async save(format) {
    let blob = new Blob([new XMLSerializer().serializeToString(this.svg)], {type: "image/svg+xml"})
    if (format === "PNG") {
      const image = Object.assign(new Image(), {src: URL.createObjectURL(blob)})
      await image.decode()
      const scale = Math.min(PNG_SCALE, MAX_PNG_WIDTH / this.width)
      const canvas = new OffscreenCanvas(scale * this.width, scale * this.totalHeight)
      canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height)
      blob = await canvas.convertToBlob()
    }
    const download = `${this.node.id}.${format.toLowerCase()}`
    Object.assign(document.createElement("a"), {href: URL.createObjectURL(blob), download}).click()
  }
}

// Give each label that occurs more than once a color, until the palette is used up. All others are gray.
function makeCategoricalColorMap(name, sortedLabels) {
  const counts = new Map()
  for (const label of sortedLabels) counts.set(label, (counts.get(label) ?? 0) + 1)
  const colored = [...counts.keys()].filter(label => counts.get(label) > 1).slice(0, CATEGORICAL_PALETTE.length)
  const entries = colored.map((label, index) => [CATEGORICAL_PALETTE[index], index ? String(label) : `${name} ${label}`])
  if (counts.size > colored.length) entries.push([GRAY, "others"])
  return {
    getColor: label => parseColor(CATEGORICAL_PALETTE[colored.indexOf(label)] ?? GRAY),
    addLegend: figure => figure.addLegend(entries),
  }
}

// Return {getColor(value), addLegend(figure)} for `measures[name]`. The scale of a factor is symmetric
// about 0. Other continuous measures are scaled from their 1st to their 99th percentile.
function makeColorMap(name) {
  const sortedValues = measures[name].filter(value => !Number.isNaN(value)).sort()
  if (name === "Community" || name === "The solver's block") return makeCategoricalColorMap(name, sortedValues)
  let [min, max] = [0.01, 0.99].map(fraction => sortedValues[Math.round(fraction * (sortedValues.length - 1))] ?? 0)
  let stops = SEQUENTIAL_PALETTE
  if (isFactor(name)) {
    max = Math.max(-sortedValues[0], sortedValues.at(-1))
    min = -max
    stops = DIVERGING_PALETTE
  }
  max = max > min ? max : min + 1
  const label = isFactor(name) ? describeMeasure(name) : name
  return {getColor: makeColorScale(stops, min, max), addLegend: figure => figure.addColorBar(stops, min, max, label)}
}

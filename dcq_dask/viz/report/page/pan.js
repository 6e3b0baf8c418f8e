// Panning of a zoomed figure, by dragging or with the arrow keys.
// Positions are [x, y] fractions of the unzoomed content, from its top left corner.

const MIN_DRAG_DISTANCE = 4 // In pixels. A shorter movement is a click.
const KEY_PAN_FRACTION = 0.2 // Of the visible width or height.
const PAN_DIRECTIONS_BY_KEY = {ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1]}

const getPanInstructions = () => view.zoom > 1 ? " Drag to pan, or focus the figure and use the arrow keys." : ""

class PanControl {
  constructor(figure) {
    Object.assign(this, {figure, center: [0.5, 0.5], isPanned: false, drag: null})
    const {svg, node} = figure
    svg.addEventListener("pointerdown", event => this.startDrag(event))
    svg.addEventListener("pointermove", event => this.continueDrag(event))
    svg.addEventListener("keydown", event => this.panByKey(event))
    // The click that ends a drag must not select a variable.
    node.addEventListener("click", event => {
      if (this.drag?.hasMoved && svg.contains(event.target)) event.stopPropagation()
    }, {capture: true})
  }

  // Return the top left corner of the visible region. `size` is the unzoomed content's [width, height] in pixels.
  // The region moves to `focus`, the position of the selected variable, if a new selection is outside it, or if
  // the zoom changes and the user has not panned since the selection. `focus` is NaN for another figure's variable.
  updateRegion(focus, size) {
    const halfLength = 0.5 / view.zoom
    const isNewSelection = view.variable !== this.variable
    if (isNewSelection) this.isPanned = false
    const isOutside = focus.some((value, axis) => Math.abs(value - this.center[axis]) > halfLength)
    const shouldRecenter = (isNewSelection && isOutside) || (view.zoom !== this.zoom && !this.isPanned)
    if (shouldRecenter && !focus.some(Number.isNaN)) this.center = focus
    this.center = this.center.map(value => clamp(value, halfLength, 1 - halfLength))
    Object.assign(this, {size, variable: view.variable, zoom: view.zoom})

    const {svg} = this.figure
    svg.classList.toggle("pannable", view.zoom > 1)
    if (view.zoom > 1) svg.setAttribute("tabindex", 0)
    else {
      svg.removeAttribute("tabindex")
      this.isPanned = false
    }
    return this.center.map(value => value - halfLength)
  }

  panTo(center) {
    Object.assign(this, {center, isPanned: true})
    this.figure.draw()
  }

  startDrag(event) {
    const canDrag = view.zoom > 1 && event.button === 0
    this.drag = canDrag ? {start: [event.clientX, event.clientY], center: this.center, hasMoved: false} : null
    if (canDrag) this.figure.svg.setPointerCapture(event.pointerId)
  }

  continueDrag(event) {
    if (!this.drag || !this.figure.svg.hasPointerCapture(event.pointerId)) return
    const offsets = [event.clientX, event.clientY].map((value, axis) => value - this.drag.start[axis])
    this.drag.hasMoved ||= Math.hypot(...offsets) >= MIN_DRAG_DISTANCE
    if (!this.drag.hasMoved) return
    document.getElementById("tooltip").hidden = true
    this.panTo(this.drag.center.map((value, axis) => value - offsets[axis] / (this.size[axis] * view.zoom)))
  }

  panByKey(event) {
    const direction = PAN_DIRECTIONS_BY_KEY[event.key]
    if (!direction || event.altKey || event.metaKey) return
    event.preventDefault()
    this.panTo(this.center.map((value, axis) => value + direction[axis] * KEY_PAN_FRACTION / view.zoom))
  }
}

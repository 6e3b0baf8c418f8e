// Markers and hit testing for maps of scattered points. A `station` is {variable, position}, in pixels.

const MAX_STATION_MARKERS = 5000 // A map with more visible stations is drawn as a raster.
const STATION_HIT_RADIUS = 12
const COINCIDENT_DISTANCE = 1.5 // In pixels. The pointer cannot distinguish stations that are closer.

const computePixelDistance = ([x0, y0], [x1, y1]) => Math.hypot(x1 - x0, y1 - y0)

// Draw a square in the color of the selected measure at each station, or a hollow one if it is not modeled.
// Circles are reserved for neighbors.
function drawStationMarkers(figure, viewport, frame, stations, colorMap) {
  const side = clamp(0.4 * Math.sqrt(frame.width * frame.height / stations.length), 4, 10)
  for (const {variable, position: [x, y]} of stations) {
    const value = measures[view.measure][variable]
    const fill = Number.isNaN(value) ? "none" : `rgb(${colorMap.getColor(value)})`
    const square = {x: x - side / 2, y: y - side / 2, width: side, height: side}
    figure.addShape("rect", {class: "station", ...square, fill, stroke: MUTED_COLOR, "stroke-width": 0.7}, viewport)
  }
}

// Return the variable of the station nearest to `pointer`, or -1 if none is near. If that station coincides
// with the selected one, return the next of the coincident stations, so that repeated clicks reach them all.
function findStationVariable(stations, pointer) {
  const nearest = findClosest(stations, ({position}) => computePixelDistance(position, pointer), STATION_HIT_RADIUS)
  if (!nearest) return -1
  const coincident = stations.filter(({position}) => computePixelDistance(position, nearest.position) < COINCIDENT_DISTANCE)
  const selectedIndex = coincident.findIndex(({variable}) => variable === view.variable)
  return selectedIndex < 0 ? nearest.variable : coincident[(selectedIndex + 1) % coincident.length].variable
}

// Decoding of the payload, the view state, and queries on the network.
// All scripts are concatenated into one module, so they share their top-level names.
// A `variable` is an index into `labels`, and an `edge` is an index into the arrays of `edges`.

const EARTH_RADIUS_KM = 6371.0088

// Invert `encode_payload` in payload.py. Arrays become typed views of one buffer.
async function decodePayload(base64) {
  const response = await fetch(`data:application/gzip;base64,${base64}`)
  const buffer = await new Response(response.body.pipeThrough(new DecompressionStream("gzip"))).arrayBuffer()
  const headerLength = new DataView(buffer).getUint32(0, true)
  const header = new TextDecoder().decode(buffer.slice(4, 4 + headerLength))
  const arrayTypes = {f: Float32Array, i: Int32Array}
  return JSON.parse(header, (_, value) =>
    value?.dtype ? new arrayTypes[value.dtype](buffer, 4 + headerLength + value.offset, value.length) : value)
}

const data = await decodePayload(document.getElementById("data").textContent)
const {labels, edges, groups, measures} = data

// The values of `view.group` that are not the index of a group.
const ALL_GROUPS = -1 // Each edge has its strongest value over all groups.
const GROUP_DIFFERENCE = -2 // Each edge has its value in the first of `view.comparedGroups` minus that in the second.

// The user's current selections.
const view = {variable: -1, group: ALL_GROUPS, comparedGroups: [0, 1], measure: "Edges", zoom: 1, showLongEdges: false}
const GROUP_VIEW_KEYS = ["group", "comparedGroups"] // The keys of `view` on which `getEdgeValue` depends.
const viewListeners = []

// Assign `changes` to `view`, and pass them to every listener.
function updateView(changes) {
  Object.assign(view, changes)
  for (const listener of viewListeners) listener(changes)
}

const range = count => Array.from({length: count}, (_, index) => index)
const clamp = (value, min, max) => Math.min(Math.max(value, min), max)
const formatCount = number => number.toLocaleString("en")
const formatValue = number => String(+number.toPrecision(3))
const formatEdgeValue = value => value ? formatValue(value) : "–"

// These ignore NaN, and accept arrays that are too long to spread into Math.max.
const findMax = values => values.reduce((max, value) => value > max ? value : max, -Infinity)
const findMin = values => values.reduce((min, value) => value < min ? value : min, Infinity)
const findExtent = values => [findMin(values), findMax(values)]

const isDifferenceShown = () => view.group === GROUP_DIFFERENCE
const getComparedNames = () => view.comparedGroups.map(group => groups[group])
const getComparedValues = edge => view.comparedGroups.map(group => edges.values[group][edge])
const describeDifference = () => getComparedNames().join(" minus ")

function getEdgeDifference(edge) {
  const [first, second] = getComparedValues(edge)
  return first - second
}

// Return what `getEdgeValue` returns in a joint fit, as a phrase.
function describeSelectedGroup() {
  if (isDifferenceShown()) return describeDifference()
  return view.group === ALL_GROUPS ? "the strongest of all groups" : `group ${groups[view.group]}`
}

// Return `title`, followed in a joint fit by `scope`, which names the groups that a figure shows.
const appendScope = (title, scope = "all groups together") => groups.length ? `${title} (${scope})` : title

// Return the partial correlation of `edge` in the selected group, or 0 if that group lacks the edge.
function getEdgeValue(edge) {
  if (isDifferenceShown()) return getEdgeDifference(edge)
  if (view.group >= 0) return edges.values[view.group][edge]
  return edges.values.reduce((strongest, values) =>
    Math.abs(values[edge]) > Math.abs(strongest) ? values[edge] : strongest, 0)
}

// Whether all groups have `edge`, with the same sign.
const isSharedEdge = edge => edges.values.every(values => values[edge] * edges.values[0][edge] > 0)

// Return {edge, variable, value} for each neighbor of `variable` in the selected group, strongest first.
function findNeighbors(variable) {
  const neighbors = []
  for (let edge = 0; edge < edges.sources.length; edge++) {
    if (edges.sources[edge] === variable) neighbors.push({edge, variable: edges.targets[edge]})
    else if (edges.targets[edge] === variable) neighbors.push({edge, variable: edges.sources[edge]})
  }
  for (const neighbor of neighbors) neighbor.value = getEdgeValue(neighbor.edge)
  return neighbors.filter(neighbor => neighbor.value).sort((a, b) => Math.abs(b.value) - Math.abs(a.value))
}

// Convert a position in degrees to a point on the unit sphere.
function toUnitVector(latitude, longitude) {
  const [phi, lambda] = [latitude, longitude].map(degrees => degrees * Math.PI / 180)
  return [Math.cos(phi) * Math.cos(lambda), Math.cos(phi) * Math.sin(lambda), Math.sin(phi)]
}

// Return the great-circle distance in km between two unit vectors.
function computeArcLength(first, second) {
  const chord = Math.hypot(...first.map((x, axis) => x - second[axis]))
  return 2 * EARTH_RADIUS_KM * Math.asin(Math.min(chord / 2, 1))
}

const getUnitVector = variable => toUnitVector(...data.coordinates.map(values => values[variable]))

// Return the great-circle distance between two variables as a whole number of km, without the unit.
function formatDistance(first, second) {
  return formatCount(Math.round(computeArcLength(getUnitVector(first), getUnitVector(second))))
}

// Return the texts of the bootstrap interval and the inclusion frequency of `edge`, or none without a bootstrap.
function formatInterval(edge) {
  if (!data.intervals) return []
  const {lower, upper, frequency} = data.intervals
  return [`${formatValue(lower[edge])} to ${formatValue(upper[edge])}`, `${Math.round(100 * frequency[edge])}%`]
}

// Return the tooltip of `edge`: its endpoints, its value in each group and, on a geographic map, its length.
function describeEdge(edge) {
  const source = edges.sources[edge]
  const target = edges.targets[edge]
  const lines = [`${labels[source]} – ${labels[target]}`]
  edges.values.forEach((values, group) => {
    lines.push(`${groups[group] ?? "Partial correlation"}: ${formatValue(values[edge])}`)
  })
  const [interval, frequency] = formatInterval(edge)
  if (interval) lines.push(`Bootstrap interval: ${interval}, in ${frequency} of the resamples`)
  if (data.isGeographic) lines.push(`${formatDistance(source, target)} km`)
  return lines.join("\n")
}

const isFactor = name => name.startsWith("Factor")

// Return the title of `measures[name]`, with the groups that it is computed from.
function describeMeasure(name) {
  if (isFactor(name)) return `${name}: standardized pattern`
  if (name === DIFFERENCE_MEASURE) return appendScope(name, describeDifference())
  return name.startsWith("Edges in ") ? name : appendScope(name)
}

const isModeled = variable => !Number.isNaN(measures.Edges[variable])

// Return the label of `variable` with its degree, or with the reason why it is not modeled.
function describeVariable(variable) {
  const degree = measures.Edges[variable]
  if (isModeled(variable)) return `${labels[variable]}: ${formatCount(degree)} neighbour${degree === 1 ? "" : "s"}`
  const reason = data.excludedVariables.includes(variable) ? "it has no data, or was set aside" : "it is constant"
  return `${labels[variable]} is not modelled: ${reason}`
}

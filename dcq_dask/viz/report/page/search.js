// The search box, which finds variables by name or by position.

const MAX_MATCHES = 30
const NUMBER = String.raw`(?:\d+\.?\d*|\.\d+)(?![\d.])`
// The groups are the sign, the degrees (or a plain number), the minutes and the seconds.
const ANGLE = String.raw`([-+]?)(${NUMBER})\s*°?(?:\s*(${NUMBER})'(?:\s*(${NUMBER})")?)?`
const geographicMaps = data.maps.filter(spec => spec.isGeographic)

function normalizeQuery(query) {
  return query.toLowerCase()
    .replace(/[\u2010-\u2015\u2212]/g, "-")
    .replace(/[º˚]|deg(rees?)?/g, "°")
    .replace(/[′’]/g, "'")
    .replace(/[″”]|''/g, '"')
    .replace(/north|south|east|west/g, word => word[0])
    .replace(/[()[\]]/g, " ")
    .trim()
}

// Return `count` coordinates as {value, hemisphere}, or null if `query` has any other form.
// Commas are separators, or else decimal marks.
function parseCoordinates(query, count) {
  const text = normalizeQuery(query)
  const hasPrefixes = /^[nsew]/.test(text)
  const pattern = new RegExp(hasPrefixes ? String.raw`([nsew]?)\s*${ANGLE}()` : String.raw`()${ANGLE}\s*([nsew]?)`, "g")
  for (const candidate of [text, text.replace(/(?<=\d),(?=\d)/g, ".")]) {
    const matches = [...candidate.matchAll(pattern)]
    if (matches.length !== count || /[^\s,;/]/.test(candidate.replace(pattern, ""))) continue
    return matches.map(([, prefix, sign, degrees, minutes = 0, seconds = 0, suffix]) => ({
      value: (sign === "-" ? -1 : 1) * (+degrees + minutes / 60 + seconds / 3600),
      hemisphere: prefix || suffix,
    }))
  }
  return null
}

// Return {latitude, longitude} in degrees, or {error}. Without hemisphere letters the latitude comes
// first, unless the first value is beyond 90.
function resolveHemispheres(coordinates) {
  const isLatitude = ({hemisphere}) => /[ns]/.test(hemisphere)
  const isLongitude = ({hemisphere}) => /[ew]/.test(hemisphere)
  const isNegated = ({hemisphere}) => /[sw]/.test(hemisphere)
  if (coordinates.every(isLatitude) || coordinates.every(isLongitude)) {
    return {error: "A position needs one latitude and one longitude, such as 50N 5W."}
  }
  if (coordinates.some(coordinate => isNegated(coordinate) && coordinate.value < 0)) {
    return {error: "Use either a minus sign or S and W, not both."}
  }
  const [first, second] = coordinates
  const hasLetters = first.hemisphere || second.hemisphere
  const isLongitudeFirst = hasLetters ? isLongitude(first) || isLatitude(second) : Math.abs(first.value) > 90
  const values = coordinates.map(coordinate => isNegated(coordinate) ? -coordinate.value : coordinate.value)
  const [latitude, longitude] = isLongitudeFirst ? values.toReversed() : values
  if (Math.abs(latitude) > 90 || Math.abs(longitude) > 360) {
    return {error: "Latitude must be between -90 and 90, and longitude between -360 and 360."}
  }
  return {latitude, longitude}
}

// Whether the map `spec` draws a cell at (x, y), which are longitude and latitude on a geographic map.
function coversPosition(spec, x, y) {
  const [left, bottom, width, height] = spec.bounds
  const [rowCount, columnCount] = spec.shape
  const xOffset = spec.isGeographic ? ((x - left) % 360 + 360) % 360 : x - left
  const fractions = [xOffset / width, (y - bottom) / height]
  if (fractions.some(fraction => fraction < -1e-6 || fraction > 1 + 1e-6)) return false
  const [column, row] = [columnCount, rowCount].map((count, axis) =>
    clamp(Math.floor(fractions[axis] * count), 0, count - 1))
  return spec.pixelPoints[row * columnCount + column] >= 0
}

// Return the minimum of `distances`, and the variables at that distance. `distances[0]` is that of variable `first`.
function findNearest(distances, first = 0) {
  const distance = findMin(distances)
  const indices = range(distances.length).filter(index => distances[index] === distance)
  return {distance, variables: indices.map(index => first + index)}
}

const describeOutside = (position, distance) =>
  `${position} is outside the region of the data. The nearest variable is ${distance} away:`

function searchGlobe(coordinates) {
  const {latitude, longitude, error} = resolveHemispheres(coordinates)
  if (error) return {variables: [], error}
  const target = toUnitVector(latitude, longitude)
  const results = geographicMaps.map(spec => {
    const distances = Array.from(spec.variablePoints, point => computeArcLength(toUnitVector(spec.y[point], spec.x[point]), target))
    return {...findNearest(distances, spec.firstVariable), isCovered: coversPosition(spec, longitude, latitude)}
  })
  const covered = results.filter(result => result.isCovered)
  if (covered.length) return {variables: covered.flatMap(result => result.variables)}
  const {distance, variables} = findClosest(results, result => result.distance, Infinity)
  const position = `${formatLatitude(latitude)} ${formatLongitude(longitude)}`
  return {variables, error: describeOutside(position, `${formatCount(Math.round(distance))} km`)}
}

// Search by x and y on a projected grid, or by x, y and z in a scan.
function searchCartesian(position) {
  const {distance, variables} = findNearest(labels.map((_, variable) =>
    Math.hypot(...data.coordinates.map((values, axis) => values[variable] - position[axis]))))
  const isCovered = data.voxelRadius ? distance <= data.voxelRadius : coversPosition(data.maps[0], ...position)
  if (isCovered) return {variables}
  return {variables, error: describeOutside(position.join(", "), formatValue(distance) + (data.voxelRadius ? " mm" : ""))}
}

// Return null if `query` is not a position.
function searchPosition(query) {
  const coordinates = parseCoordinates(query, geographicMaps.length ? 2 : data.coordinates.length)
  if (!coordinates?.length) return null
  if (geographicMaps.length) return searchGlobe(coordinates)
  return coordinates.some(({hemisphere}) => hemisphere) ? null : searchCartesian(coordinates.map(({value}) => value))
}

// Return {variables, error}. With an `error`, the variables are only suggestions, and Enter selects none.
// The order is exact names, then a position, then names that start with `query`, then names that contain it.
function searchVariables(query) {
  const text = query.toLowerCase()
  const [exact, prefixed, containing] = [[], [], []]
  labels.forEach((label, variable) => {
    const index = label.toLowerCase().indexOf(text)
    if (index > 0) containing.push(variable)
    else if (index === 0 && label.length > text.length) prefixed.push(variable)
    else if (index === 0) exact.push(variable)
  })
  const variables = [exact, prefixed, containing].flat()
  const byName = {variables, error: variables.length ? "" : "No variable matches."}
  return exact.length ? byName : searchPosition(query) ?? byName
}

function setUpSearch() {
  const input = document.getElementById("search")
  const matches = document.getElementById("matches")
  if (geographicMaps.length) input.placeholder = "such as 50N 5W"
  else input.placeholder = data.coordinates.length ? "its coordinates" : "its name"
  let result = {variables: []}
  input.addEventListener("input", () => {
    const query = input.value.trim()
    result = query ? searchVariables(query) : {variables: []}
    matches.replaceChildren(result.error ?? "")
    for (const variable of result.variables.slice(0, MAX_MATCHES)) addVariableButton(matches, variable)
    if (result.variables.length > MAX_MATCHES) matches.append(`and ${formatCount(result.variables.length - MAX_MATCHES)} more`)
  })
  input.addEventListener("keydown", event => {
    if (event.key === "Enter" && !result.error && result.variables.length) selectVariable(result.variables[0])
  })
}

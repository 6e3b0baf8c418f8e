// The entry point: create the controls and the figures, and select the variable of highest degree.

const getElement = id => document.getElementById(id)

function addGroupMenu(parent) {
  const options = [[ALL_GROUPS, "The strongest of all"], ...groups.entries()]
  if (groups.length > 1) options.push([GROUP_DIFFERENCE, describeDifference()])
  const menu = addMenu(parent, "Group", options.map(([, text]) => text), index => updateView({group: options[index][0]}))
  viewListeners.push(changes => {
    if ("comparedGroups" in changes) menu.lastChild.textContent = describeDifference()
  })
}

function addControls(parent) {
  if (groups.length) addGroupMenu(parent)
  if (data.maps.length) {
    const names = Object.keys(measures)
    addMenu(parent, "Map of", names, index => updateView({measure: names[index]}))
  }
  if (data.maps.length || data.overview) {
    addMenu(parent, "Zoom", ["None", "2 ×", "4 ×", "8 ×", "16 ×"], index => updateView({zoom: 2 ** index}))
  }
  if (data.longEdges?.count) {
    const label = addElement(parent, "label", {}, "Long edges ")
    const checkbox = addElement(label, "input", {type: "checkbox"})
    checkbox.addEventListener("change", () => updateView({showLongEdges: checkbox.checked}))
  }
}

function addNetworkPlots(parent) {
  data.maps.forEach((spec, index) => new MapView(parent, spec, `map-${index + 1}`))
  if (data.overview) {
    const viewKeys = ["variable", "zoom", ...GROUP_VIEW_KEYS]
    const figure = new Figure(parent, "overview", figure => drawOverview(figure, panControl), viewKeys)
    const panControl = new PanControl(figure)
    figure.node.classList.add("wide")
  }
}

function addModelPlots(parent) {
  new Figure(parent, "degrees", drawDegreeHistogram)
  for (const curve of data.curves) {
    new Figure(parent, curve.name.toLowerCase(), figure => drawSelectionCurve(figure, curve))
  }
}

function addSolverPlots(parent) {
  const hasPositiveGap = data.convergence.estimates.some((value, index) => index % 2 && value > 0)
  if (hasPositiveGap) new Figure(parent, "convergence", drawConvergence)
  Object.entries(data.matrices).forEach(([title, strengths], index) => {
    new Figure(parent, `matrix-${index + 1}`, figure => drawMatrix(figure, appendScope(title, `group ${groups[0]}`), strengths))
  })
}

if (getElement("differences")) setUpDifferences(getElement("differences"))
addControls(getElement("controls"))
addNetworkPlots(getElement("network-plots"))
setUpExplorer()
addModelPlots(getElement("model-plots"))
addSolverPlots(getElement("solver-plots"))

view.variable = measures.Edges.indexOf(findMax(measures.Edges))
if (getElement("factors")) setUpFactors(getElement("factors"))
updateView({variable: view.variable, width: innerWidth})
addEventListener("resize", () => {
  if (innerWidth !== view.width) updateView({width: innerWidth})
})
document.body.dataset.ready = true

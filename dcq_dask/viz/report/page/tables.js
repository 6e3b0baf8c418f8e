// Scrollable tables whose rows start with a variable. Each table is one tab stop, and arrow keys move within it.

const ROW_BATCH_SIZE = 500
const ROW_STEPS_BY_KEY = {ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity}

class VariableTable {
  // The table renders `batchSize` rows at first, and as many more whenever it is scrolled near its end.
  constructor(parent, id, batchSize = ROW_BATCH_SIZE) {
    this.batchSize = batchSize
    this.node = addElement(parent, "div", {className: "scrollable", id, tabIndex: -1})
    this.node.addEventListener("scroll", () => {
      const {scrollTop, clientHeight, scrollHeight} = this.node
      if (scrollTop + 2 * clientHeight > scrollHeight) this.renderRows(this.buttons.length + batchSize)
    })
    this.node.addEventListener("keydown", event => this.moveFocus(event))
    this.node.addEventListener("focusin", ({target}) => {
      if (this.buttons.includes(target)) this.setTabStop(target)
    })
  }

  // Replace the content with one row for each of `items`, and scroll to the top.
  // `getRow` maps an item to its variable, followed by the text of its other cells.
  showItems(headers, items, getRow) {
    const hadFocus = this.node.contains(document.activeElement)
    Object.assign(this, {items, getRow, buttons: []})
    this.node.replaceChildren()
    if (!items.length) return
    this.table = addElement(this.node, "table", {className: "list"})
    const headerRow = addElement(this.table, "tr")
    for (const header of headers) addElement(headerRow, "th", {}, header)
    this.renderRows(this.batchSize)
    this.setTabStop(this.buttons[0])
    this.node.scrollTo(0, 0)
    if (hadFocus) this.buttons[0].focus({preventScroll: true})
  }

  // Append rows until there are `rowCount`, or no more items.
  renderRows(rowCount) {
    for (const item of this.items.slice(this.buttons.length, rowCount)) {
      const [variable, ...cells] = this.getRow(item)
      const row = addElement(this.table, "tr")
      const button = addVariableButton(addElement(row, "td"), variable)
      button.tabIndex = -1
      this.buttons.push(button)
      for (const cell of cells) addElement(row, "td", {}, cell)
    }
  }

  setTabStop(button) {
    if (this.tabStop) this.tabStop.tabIndex = -1
    this.tabStop = button
    button.tabIndex = 0
  }

  // End moves to the last rendered row, which renders the next batch.
  moveFocus(event) {
    const step = ROW_STEPS_BY_KEY[event.key]
    if (!step || !this.buttons.length) return
    event.preventDefault()
    this.buttons[clamp(this.buttons.indexOf(this.tabStop) + step, 0, this.buttons.length - 1)].focus()
  }
}

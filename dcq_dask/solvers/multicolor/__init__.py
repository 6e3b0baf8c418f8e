"""The multicolor sweep: block coordinate descent in which many rows of W are updated at once.

Panel t of W has the color t mod `color_count`, and the planner orders the variables so that those of one
color are only weakly coupled. All lassos of a color are solved from the same W, and their row updates are
applied together. The same code runs on one process's threads, and on many workers that each hold a shard.

These designs were measured on real fields and gene sets, and rejected:

- Solving a band of neighboring variables on its own submatrix, one lasso at a time. It reads W less often, so
  it is up to twice as fast on large smooth fields on two cores, but a quarter of it is serial.
- Several such bands at once, or all lassos from the same W. Both cycle or diverge.
- Four colors. A sweep reads W less often, but smooth fields then need verification, which costs more.
- More, older or more scattered candidates in place of verification. Each cycles on some smooth field.
- Skipping the rows with a small residual. It needs up to twice as many sweeps.
- Updating a color's coupled rows one after another within a tile. It needs more sweeps, or diverges.
"""

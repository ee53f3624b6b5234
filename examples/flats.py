"""Explains the rents that a table model predicts for flats. It draws docs/explain.png."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from anymlp.sklearn import TabularRegressor

random, rows = np.random.default_rng(0), 1000
towns = {"Bern": 350, "Graz": -300, "Oslo": 150, "Turku": -200}
flats = pd.DataFrame({"town": random.choice([*towns], rows), "area": random.uniform(25, 140, rows).round()})
flats = flats.assign(floor=random.integers(0, 9, rows), lift=random.random(rows) < 0.6)
flats["listed"] = pd.Timestamp("2021-01-01") + pd.to_timedelta(random.integers(0, 1400, rows), "D")
# A high floor adds to the rent only where there is a lift.
rent = 400 + flats["town"].map(towns) + 9 * flats["area"] + flats["floor"] * np.where(flats["lift"], 30, -40)
rent += 0.2 * (flats["listed"] - flats["listed"].min()).dt.days + random.normal(0, 50, rows)

model = TabularRegressor(effort=0.5, members=4, random_state=0).fit(flats, rent)
contributions, baseline = model.explain(flats)
print(model.summary())

figure = Figure(figsize=(9, 3.2), layout="constrained")
left, right = figure.subplots(1, 2)
parts, ends = contributions[0], baseline + contributions[0].cumsum()
labels = [f"{name} = {value}".removesuffix(" 00:00:00") for name, value in flats.iloc[0].items()]
bars = left.barh(labels, parts, left=ends - parts, color=np.where(parts > 0, "C2", "C3"))
left.bar_label(bars, [f"{part:+.0f}" for part in parts], padding=3)
left.axvline(baseline, color="grey", linestyle=":")
left.use_sticky_edges = False
left.margins(x=0.15)
left.set(title=f"One flat: from the baseline {baseline:.0f} to {ends[-1]:.0f}", xlabel="rent")
left.invert_yaxis()
for has_lift, label in ((True, "with a lift"), (False, "without")):
    chosen = flats["lift"] == has_lift
    right.plot(flats["floor"][chosen], contributions[chosen, 2], ".", alpha=0.4, label=label)
right.set(title="All flats", xlabel="floor", ylabel="its contribution")
right.legend()
figure.savefig("explain.png", dpi=110)

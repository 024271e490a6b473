"""The tables and the plot for picks.py, from its saved measurements."""

from dataclasses import dataclass
from statistics import harmonic_mean, mean, median

from studies import DOCS
from studies.search.picks_grid import GRID, name_of
from studies.tools.stopwatch import Record

RULES = {"torch's default": "0,2", "CPUs - 1": "1,2", "always 4 workers": "4,2"}
TUNERS = ("loadtune", "plain TPE", "random search", "model alone", "speedtune")


@dataclass
class Judged:
    """One workload. Settings that were repeated are compared with the best of the repeats, and
    the others with the best of the grid."""

    record: Record
    name: str

    def __post_init__(self) -> None:
        self.grid = self.under("grid")
        picks = {key.split("/")[0] for key in self.under("repeats")}
        self.real = {p: harmonic_mean(self.under(f"repeats/{p}").values()) for p in picks}
        self.shares = {pick: rate / max(self.grid.values()) for pick, rate in self.grid.items()}
        self.shares |= {pick: rate / max(self.real.values()) for pick, rate in self.real.items()}

    def under(self, key: str) -> dict:
        return self.record.under(f"{self.name}/{key}")

    def runs(self, tuner: str) -> list[dict]:
        return list(self.under(f"tuned/{tuner}").values())

    def share(self, method: str) -> float:
        if method in RULES:
            return self.shares[RULES[method]]
        return mean(self.shares[name_of(run["pick"])] for run in self.runs(method))

    def truth(self, run: dict) -> float:
        return (self.grid | self.real)[name_of(run["pick"])]

    def cheapest(self) -> int:
        return min(int(pick.split(",")[0]) for pick, share in self.shares.items() if share >= 0.97)

    def ranked_pairs(self) -> list[bool]:
        """For two settings in one study whose epochs differ by 10%: did their trials agree?"""
        agreed = []
        for run in self.runs("speedtune"):
            first = {name_of(trial[:2]): trial[2] for trial in reversed(run["trials"])}
            known = [pick for pick in first if pick in self.shares]
            agreed += [
                first[one] > first[other]
                for one in known
                for other in known
                if self.shares[one] > 1.1 * self.shares[other]
            ]
        return agreed


def _tuners(workloads: list[Judged]) -> list[str]:
    return [tuner for tuner in TUNERS if all(each.runs(tuner) for each in workloads)]


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def tables(workloads: list[Judged]) -> None:
    _row("", *(each.name for each in workloads), "mean")
    _row(*["---"] * (len(workloads) + 2))
    for method in (*RULES, *_tuners(workloads)):
        cells = [f"{each.share(method):.0%}" for each in workloads]
        if method in TUNERS:
            seconds = (median(run["seconds"] for run in each.runs(method)) for each in workloads)
            cells = [f"{cell} ({s:.0f} s)" for cell, s in zip(cells, seconds, strict=True)]
        _row(method, *cells, f"{mean(each.share(method) for each in workloads):.1%}")

    print()
    _row("workload", "best", "picks", "worst pick", "cheapest within 3%", "rate error", "cached")
    _row(*["---"] * 7)
    for each in workloads:
        runs, again = each.runs("speedtune"), each.record.values[f"{each.name}/again"]
        errors = sorted(run["claimed"] / each.truth(run) - 1 for run in runs)
        picks = [name_of(run["pick"]) for run in runs]
        best = max(each.real, key=each.real.get)
        _row(
            each.name,
            f"{best} ({each.real[best]:,.0f}/s)",
            " ".join(picks),
            f"{min(each.shares[pick] for pick in picks):.0%}",
            each.cheapest(),
            f"{errors[0]:+.0%} to {errors[-1]:+.0%}",
            f"{again['seconds']:.1f} s" if again["cached"] else "retuned",
        )


def targets(workloads: list[Judged]) -> None:
    runs = [(each, run) for each in workloads for run in each.runs("speedtune")]
    seconds = [run["seconds"] for _, run in runs]
    errors = [abs(run["claimed"] / each.truth(run) - 1) for each, run in runs]
    covered = sum(run["interval"][0] <= each.truth(run) <= run["interval"][1] for each, run in runs)
    thrifty = sum(run["pick"][0] <= 1.5 * each.cheapest() for each, run in runs)
    wins = [run["speedup"] != 1 for each in workloads for run in each.under("from best").values()]
    pairs = [agreed for each in workloads for agreed in each.ranked_pairs()]
    print(f"\ntime: median {median(seconds):.1f} s, most {max(seconds):.1f} s")
    print(f"rate error: median {median(errors):.1%}, most {max(errors):.1%}")
    print(f"interval covers: {covered} of {len(runs)}; thrifty: {thrifty} of {len(runs)}")
    print(f"gains claimed over the best: {sum(wins)} of {len(wins)}")
    print(f"pairs that short trials rank as whole epochs do: {sum(pairs)} of {len(pairs)}")
    for tuner in _tuners(workloads):
        claims = [
            run["claimed"] / each.truth(run) for each in workloads for run in each.runs(tuner)
        ]
        print(f"{tuner} claims up to {max(claims):.1f}x its real rate")


def plot(workloads: list[Judged]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    shares, claims = figure.subplots(1, 2)
    methods = [*RULES, *_tuners(workloads)]
    for at, method in enumerate(methods):
        values = [100 * each.share(method) for each in workloads]
        shares.barh(at, mean(values), color="#2a7f62" if method == "speedtune" else "#c3cbd3")
        shares.plot(values, [at] * len(values), ".", color="#222", markersize=4)
    shares.set_yticks(range(len(methods)), methods)
    shares.set(xlabel="% of the best epoch (bar: mean; dots: workloads)", title="The pick")
    styles = {"plain TPE": "x", "random search": "+", "speedtune": "o"}
    for tuner, style in ((each, styles[each]) for each in methods if each in styles):
        runs = [(each.truth(run), run["claimed"]) for each in workloads for run in each.runs(tuner)]
        colour = "#2a7f62" if tuner == "speedtune" else "#777"
        claims.loglog(*zip(*runs, strict=True), style, color=colour, label=tuner, markersize=5)
    claims.axline((100, 100), (1000, 1000), color="#aaa", linewidth=1, zorder=0)
    claims.set(xlabel="real samples/s", ylabel="claimed samples/s", title="The reported rate")
    claims.legend(loc="lower right")
    figure.savefig(DOCS / "benchmark.png", dpi=110)


def main() -> None:
    record = Record("picks")
    workloads = [Judged(record, name) for name in GRID if record.under(f"{name}/from best")]
    tables(workloads)
    targets(workloads)
    plot(workloads)


if __name__ == "__main__":
    main()

"""How soon the daemon flags each scenario variant, at its default rates, against baselines that it learned.

python -m benchmarks.daemon.scenarios [--held-out] [FAMILY...]

To save time it learns at ten times the rate, up to the default number of samples, and then reloads.
"""

import argparse
import itertools
import random
import tempfile
import time
from datetime import datetime
from pathlib import Path

from hwmon import console
from hwmon.daemon.config import Sampling
from hwmon.sim.corpus import Setup, scenario_setup
from hwmon.sim.scenarios import FAMILIES, HELD_OUT
from tests.daemons import Daemon, own_daemon

PATIENCE = 5.0  # seconds
HURRIED = {
    "sampling": {"rate": 997, "budget_percent": 100, "interval_seconds": 0.2},
    "learning": {"min_seconds": 1, "settle_seconds": 0},
    "state": {"bundle_seconds": 0.2},
}


def learn(daemon: Daemon, setup: Setup) -> None:
    for seed in itertools.count():
        with setup.prepare(seed, seconds=0.7) as launch:
            daemon.run(*launch.argv, env=launch.env, cwd=launch.cwd, stdout=-3)
            if daemon.states(launch.argv[0]) == ["monitoring"]:
                return


def attempt(daemon: Daemon, setup: Setup, variant: str | None, options: argparse.Namespace) -> str:
    calm = options.onset + random.uniform(0, Sampling().interval_seconds)  # anywhere between two reads
    with setup.prepare(options.seed, variant, options.share, calm, calm + PATIENCE) as launch:
        onset = time.time() + calm
        process = daemon.spawn(*launch.argv, env=launch.env, cwd=launch.cwd, stdout=-3)
        while process.poll() is None and not daemon.alerts(process.pid):
            time.sleep(0.05)
        process.kill()
        process.wait()
    daemon.catch_up()
    for alert in daemon.alerts(process.pid)[:1]:
        delay = datetime.fromisoformat(alert["time"]).timestamp() - onset
        cpu = max(alert["alert_cpu_seconds"] - calm, 0)
        channels = ", ".join(alert["evidence"])
        return f"{alert['verdict']} after {delay:.1f} s ({cpu:.1f} s of CPU time): {channels}"
    return "not flagged"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("families", nargs="*")
    parser.add_argument("--held-out", action="store_true", help="add the families that nothing is tuned on")
    parser.add_argument("--share", type=float, default=0.1, help="of CPU time that the deviation takes")
    parser.add_argument("--onset", type=float, default=0.3, help="seconds of normal work first, at least")
    parser.add_argument("--seed", type=int, default=1000, help="of the programs' input")
    parser.add_argument("--no-faults", action="store_true", help="record no page faults at rest")
    options = parser.parse_args()
    families = options.families or [each for each in FAMILIES if options.held_out or each not in HELD_OUT]
    faults = {"faults": not options.no_faults}
    with tempfile.TemporaryDirectory() as name, own_daemon(Path(name), HURRIED) as daemon:
        chosen = [scenario_setup(family, Path(name)) for family in families]
        daemon.start(sampling=faults)
        for setup in chosen:
            learn(daemon, setup)
        daemon.base = {"alerts": {"fold_seconds": 0}}
        daemon.reload(sampling=faults)
        for setup in chosen:
            for variant in (None, *setup.variants):
                outcome = attempt(daemon, setup, variant, options)
                console.say(
                    f"{setup.name + '*' * setup.held_out:<20} {variant or 'benign twin':<14} {outcome}"
                )
        daemon.stop()


if __name__ == "__main__":
    main()

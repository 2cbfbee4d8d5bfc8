"""The table of algorithms. The package's exports, the Zoo, the command line and the contract suite all read it."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parent
# Inside the package when installed from a wheel, beside it in a checkout.
HYPERPARAMS_FOLDER = (_PACKAGE if (_PACKAGE / "hyperparams").is_dir() else _PACKAGE.parent) / "hyperparams"


@dataclass(frozen=True)
class Algorithm:
    """One ``--algo``. Its parts are named and not imported, so that reading the table costs nothing.

    :param family: The folder that holds it. ``views.py`` there draws what ``sb3-ext inspect`` shows.
    :param entries_of: The algorithm whose hyperparameter file it shares.
    """

    name: str
    class_name: str
    family: str
    entries_of: str | None = None

    @property
    def cls(self) -> Any:
        return pkgutil.resolve_name(f"sb3_ext.{self.family}:{self.class_name}")

    @property
    def hyperparams(self) -> Path:
        return HYPERPARAMS_FOLDER / f"{self.entries_of or self.name}.yml"


ALGORITHMS = {
    row.name: row
    for row in (
        Algorithm("hmbsac", "HMBSAC", "hmbsac"),
        Algorithm("mbsac", "MBSAC", "hmbsac", entries_of="hmbsac"),
        Algorithm("mpc", "MPC", "mpc"),
        Algorithm("gail", "GAIL", "gail"),
        Algorithm("dac", "DAC", "gail"),
        Algorithm("bc", "BC", "gail"),
        Algorithm("option_critic", "OptionCritic", "option_critic"),
        Algorithm("option_ppo", "OptionPPO", "option_critic"),
        Algorithm("feudal", "Feudal", "feudal"),
        Algorithm("metricrl", "MetricRL", "metricrl"),
        Algorithm("rainbow", "Rainbow", "rainbow"),
        Algorithm("pnn", "ProgressiveDQN", "pnn"),
        Algorithm("unreal", "UNREAL", "unreal"),
        Algorithm("residual_sac", "ResidualSAC", "residual_sac"),
    )
}

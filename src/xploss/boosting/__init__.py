"""Losses as objectives and metrics for LightGBM and XGBoost."""

import importlib
from typing import TYPE_CHECKING, Any

from xploss._extras import require
from xploss.boosting._lightgbm import LightGBMObjective, lightgbm
from xploss.boosting._xgboost import XGBoostObjective, _NamedMetric, xgboost

if TYPE_CHECKING:
    from xploss.boosting._lightgbm_estimators import LGBMClassifier as LGBMClassifier
    from xploss.boosting._lightgbm_estimators import LGBMRegressor as LGBMRegressor
    from xploss.boosting._xgboost_estimators import XGBClassifier as XGBClassifier
    from xploss.boosting._xgboost_estimators import XGBRegressor as XGBRegressor

__all__ = ["LightGBMObjective", "XGBoostObjective", "lightgbm", "xgboost"]

# A pickle then holds names that stay when a class moves to another file. Those of 0.1.0 also name
# `_NamedMetric`, and `_side_data.KeptRows`.
for _class in (LightGBMObjective, XGBoostObjective, _NamedMetric):
    _class.__module__ = __name__

_BOOSTER_OF = {
    "LGBMClassifier": "lightgbm",
    "LGBMRegressor": "lightgbm",
    "XGBClassifier": "xgboost",
    "XGBRegressor": "xgboost",
}


def __getattr__(name: str) -> Any:
    """An estimator is a subclass of its booster's, so it is imported when it is first named."""
    if (booster := _BOOSTER_OF.get(name)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require(booster, extra=booster)
    require("sklearn", extra="sklearn")
    found = getattr(importlib.import_module(f"{__name__}._{booster}_estimators"), name)
    found.__module__ = __name__
    return found

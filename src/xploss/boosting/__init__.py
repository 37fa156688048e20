"""Losses as objectives and metrics for LightGBM and XGBoost."""

from xploss.boosting._lightgbm import LightGBMObjective, lightgbm
from xploss.boosting._xgboost import XGBoostObjective, _NamedMetric, xgboost

__all__ = ["LightGBMObjective", "XGBoostObjective", "lightgbm", "xgboost"]

# A pickled estimator then holds names that stay when a class moves to another file.
for _class in (LightGBMObjective, XGBoostObjective, _NamedMetric):
    _class.__module__ = __name__

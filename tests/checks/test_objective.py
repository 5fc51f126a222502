from raykiln.checks.objective import value_of
from raykiln.plugins.interface import Objective


def test_a_metric_that_stands_in_for_the_objective_is_found_in_a_result_with_no_curve():
    objective = Objective("val/rmse", also=("val/log_loss",))
    assert value_of(objective, {"val_log_loss": 0.5}, {}) == 0.5
    assert value_of(objective, {"val_log_loss": 0.5, "val_rmse": 2.0}, {"val/rmse": [(1, 3.0)]}) == 2.0

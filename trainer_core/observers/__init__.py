"""The built-in observers. They register as any plugin does."""

from trainer_core.api import hookimpl


@hookimpl
def trainer_register_observers() -> dict[str, str]:
    return {
        "console": "trainer_core.observers.console:Console",
        "metrics": "trainer_core.observers.metrics_file:MetricsFile",
        "tensorboard": "trainer_core.observers.tensorboard:TensorBoard",
        "wandb": "trainer_core.observers.wandb:WeightsAndBiases",
        "mlflow": "trainer_core.observers.mlflow:MLflow",
    }

"""The porting table as data. It is tested, printed in the docs, and used to measure the peers."""

from tests.porting import (
    aidotnet,
    julia,
    keras,
    large_models,
    monai,
    optax,
    ordered,
    sklearn,
    statistics,
    torch,
)

PYTHON_PEERS = [torch.PEER, optax.PEER, keras.PEER, sklearn.PEER]
PEERS = [
    *PYTHON_PEERS,
    statistics.PEER,
    statistics.XGBOOST,
    large_models.PEER,
    monai.PEER,
    ordered.PEER,
    julia.PEER,
    aidotnet.PEER,
]

#!/usr/bin/env python3
"""Write tests/fixtures/images/hyperparameters.summary: the Summary in which TensorBoard keeps a run's settings."""

from pathlib import Path

from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.plugins.hparams import metadata, plugin_data_pb2

OUT = Path(__file__).resolve().parents[2] / "tests/fixtures/images/hyperparameters.summary"

data = plugin_data_pb2.HParamsPluginData(version=metadata.PLUGIN_DATA_VERSION)
settings = data.session_start_info.hparams
settings["a.augment"].bool_value = True
settings["a.betas"].string_value = "[0.9, 0.95]"
settings["b.c.from"].string_value = "花"
settings["b.c.lr"].number_value = 0.25
settings["b.c.steps"].number_value = 3
plugin = SummaryMetadata.PluginData(
    plugin_name=metadata.PLUGIN_NAME, content=data.SerializeToString(deterministic=True)
)
value = Summary.Value(tag=metadata.SESSION_START_INFO_TAG, metadata=SummaryMetadata(plugin_data=plugin))
OUT.write_bytes(Summary(value=[value]).SerializeToString())

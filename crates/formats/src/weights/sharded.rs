//! Checkpoints that several ranks saved in pieces. A piece is refused, with the way to join them.

use std::fmt::Display;
use std::path::Path;

use super::view::View;
use super::{Contents, TensorInfo};
use crate::{Error, Result};

const GATHER: &str = "Save get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), from \
                      torch.distributed.checkpoint.state_dict";
const JOIN_DCP: &str =
    "Join it with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt`";
const JOIN_DCP_SAFETENSORS: &str = "Join the files with torch.distributed.checkpoint's consolidate_safetensors_files";
const JOIN_ZERO: &str = "Join it with the zero_to_fp32.py that DeepSpeed saved in the checkpoint's folder";
const JOIN_XLA: &str = "Join the ranks' files with `python -m torch_xla.distributed.fsdp.consolidate_sharded_ckpts`";

pub(super) fn dtensor(part: impl Display) -> Error {
    Error::input(format!("it is sharded: the file holds only one rank's {part}"))
        .advise(format_args!("{GATHER}, or each tensor's full_tensor()"))
}

pub(super) fn sharded_tensor() -> Error {
    Error::input("it is a ShardedTensor, of which each rank saves only its own shards").advise(GATHER)
}

pub(super) fn xla_reference() -> Error {
    Error::input("torch_xla.utils.serialization saved it in a file of its own")
        .advise("Load the checkpoint with that module's load(), and save it with torch.save")
}

/// Refuses the files of `torch.distributed.checkpoint`. One of them is many `torch.save` archives end to end.
pub(super) fn check_path(path: &Path) -> Result<()> {
    if is_dcp(&path.file_name().unwrap_or_default().to_string_lossy()) {
        return Err(Error::input("it is part of a sharded torch.distributed.checkpoint (DCP) folder").advise(JOIN_DCP));
    }
    Ok(())
}

fn is_dcp(file_name: &str) -> bool {
    file_name == ".metadata" || file_name.ends_with(".distcp")
}

fn is_dcp_safetensors(file_name: &str) -> bool {
    file_name.starts_with("shard-") && file_name.contains("-model-") && file_name.ends_with(".safetensors")
}

/// Explains a folder that has no whole model, from the names in it.
pub(super) fn check_folder(names: &[String]) -> Result<()> {
    for name in names {
        let (kind, cure) = if is_dcp(name) {
            ("torch.distributed.checkpoint (DCP)", JOIN_DCP.into())
        } else if is_dcp_safetensors(name) {
            ("torch.distributed.checkpoint (DCP)", JOIN_DCP_SAFETENSORS.into())
        } else if name == "pytorch_model_fsdp_0" {
            ("FSDP", JOIN_DCP.replace("FOLDER", name))
        } else if name == "zero_to_fp32.py" || name.contains("zero_pp_rank_") {
            ("DeepSpeed ZeRO", JOIN_ZERO.into())
        } else {
            continue;
        };
        return Err(Error::input(format!("it is a sharded {kind} checkpoint")).advise(cure));
    }
    Ok(())
}

/// Refuses the pieces that look like ordinary tensors.
pub(super) fn check_contents(path: &Path, contents: &Contents) -> Result<()> {
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    if contents.metadata.contains_key("DCP_SHARDING_INFO") && is_dcp_safetensors(&file_name) {
        return Err(Error::input("it is one rank's shard of a checkpoint").advise(JOIN_DCP_SAFETENSORS));
    }
    for (TensorInfo { name, .. }, _) in &contents.tensors {
        for part in name.split('.') {
            let (kind, cure) = match part {
                "fp32_flat_groups" | "single_partition_of_fp32_groups" => ("DeepSpeed ZeRO", JOIN_ZERO),
                "_flat_param" => ("FSDP", GATHER),
                _ if part.starts_with("_fsdp_shard") => ("XLA FSDP", JOIN_XLA),
                _ => continue,
            };
            return Err(Error::input(format!("{name:?} is one rank's flattened shard, from {kind}")).advise(cure));
        }
    }
    Ok(())
}

/// Checks a `model_states.pt`, which is known by its `mp_world_size`. Under ZeRO 1 and 2 it holds the whole model.
pub(super) fn check_deepspeed(mp_world_size: Option<usize>, tensors: &[(TensorInfo, View)]) -> Result<()> {
    let Some(ranks) = mp_world_size else { return Ok(()) };
    if ranks > 1 {
        return Err(Error::input(format!("it is one of {ranks} model-parallel shards from DeepSpeed (mp_world_size)"))
            .advise("Merge them with the tools of the program that trained the model"));
    }
    match tensors.iter().find(|(info, _)| info.shape == [0] && info.name.ends_with(".weight")) {
        Some((TensorInfo { name, .. }, _)) => {
            Err(Error::input(format!("{name:?} is empty, because DeepSpeed ZeRO 3 sharded it")).advise(JOIN_ZERO))
        }
        None => Ok(()),
    }
}

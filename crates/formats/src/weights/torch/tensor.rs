//! Reads one tensor from the call that would rebuild it.

use super::left_out::Ledger;
use super::numpy::Array;
use super::objects::find;
use super::pickle::{Node, Pickle, Value};
use crate::weights::view::{MAX_RANK, Region, View};
use crate::weights::{StoredType, TensorInfo, device_tag, sharded, truncated};
use crate::{Error, Result};

/// How many rebuilding functions may wrap each other.
const MAX_WRAPPERS: usize = 64;

/// A reference to a storage: `("storage", class, key, device, count)`, and in old files a window on it.
pub(super) struct Storage<'a> {
    pub key: &'a str,
    pub dtype: StoredType,
    device: &'a str,
    /// The start and length, in elements.
    window: Option<(usize, usize)>,
}

impl<'a> Storage<'a> {
    /// `None` if the id refers to something else, such as a module's source code.
    pub fn parse(pickle: &Pickle<'a>, id: Value) -> Result<Option<Self>> {
        let Some(&[Value::Text("storage"), class, Value::Text(key), Value::Text(device), _, ref rest @ ..]) =
            pickle.sequence(id)
        else {
            return Ok(None);
        };
        let dtype = match pickle.global(class).ok_or_else(malformed)?.1 {
            "UntypedStorage" => StoredType::U8,
            class => StoredType::from_torch_storage(class).ok_or_else(|| unsupported(class))?,
        };
        let window = match rest.first().and_then(|&window| pickle.sequence(window)) {
            Some([_, start, length]) => Some(start.count().zip(length.count()).ok_or_else(malformed)?),
            Some(_) => return Err(malformed()),
            None => None,
        };
        Ok(Some(Self { key, dtype, device, window }))
    }
}

fn malformed() -> Error {
    truncated("a tensor's description is malformed")
}

fn unsupported(what: &str) -> Error {
    let what = what.escape_debug();
    Error::input(format!("only plain, dense tensors can be read, and this one is made with {what}"))
        .advise("Convert it in PyTorch, as with to_dense(), dequantize() or clone(), and save it again")
}

/// Whether calling this makes some kind of tensor. Those that cannot be read are errors and are not passed over.
pub(super) fn makes_tensor((module, name): (&str, &str)) -> bool {
    matches!(module, "torch._utils" | "torch._tensor" | "torch.tensor") && name.starts_with("_rebuild")
        || (module, name) == ("torch.nn.parameter", "Parameter")
}

/// The tensors that it returns have no names yet.
pub(super) struct Reader<'p, 'a> {
    pub pickle: &'p Pickle<'a>,
    /// The bytes of the pickle, which hold those of its NumPy arrays.
    pub source: &'p Region,
    /// Finds the bytes of a storage from its key.
    pub storage: &'p mut dyn FnMut(&str) -> Result<Region>,
    pub ledger: Ledger<'p, 'a>,
}

impl<'a> Reader<'_, 'a> {
    pub fn tensor(&mut self, value: Value, depth: usize) -> Result<(TensorInfo, View)> {
        let Some(&Node::Call { callable, arguments, .. }) = self.pickle.node(value) else { return Err(malformed()) };
        self.call(callable, arguments, depth)
    }

    /// Reads a call of one of PyTorch's rebuilding functions, which may wrap another.
    fn call(&mut self, callable: Value, arguments: Value, depth: usize) -> Result<(TensorInfo, View)> {
        let pickle = self.pickle;
        let (_, function) = pickle.global(callable).filter(|_| depth < MAX_WRAPPERS).ok_or_else(malformed)?;
        pickle.spend(1)?;
        match (function, pickle.sequence(arguments).ok_or_else(malformed)?) {
            ("_rebuild_parameter" | "_rebuild_parameter_with_state" | "Parameter", &[data, ..]) => {
                self.tensor(data, depth + 1)
            }
            ("_rebuild_device_tensor_from_cpu_tensor", &[data, dtype, device, ..]) => {
                let tensor = self.tensor(data, depth + 1)?;
                self.moved(tensor, dtype, device)
            }
            ("_rebuild_device_tensor_from_numpy" | "_rebuild_xla_tensor", &[data, dtype, device, ..]) => {
                let tensor = self.array(data)?;
                self.moved(tensor, dtype, device)
            }
            ("_rebuild_from_type" | "_rebuild_from_type_v2", &[callable, class, arguments, state]) => {
                let is_wrapper = pickle.global(callable).is_some_and(|(_, name)| name == "_rebuild_wrapper_subclass");
                match pickle.global(class) {
                    Some((_, "DTensor")) if is_wrapper => self.distributed(arguments, state, depth + 1),
                    Some((_, "ShardedTensor")) => Err(sharded::sharded_tensor()),
                    Some((module, name)) if is_wrapper => Err(unsupported(&format!("{module}.{name}"))),
                    _ => self.call(callable, arguments, depth + 1),
                }
            }
            ("_rebuild_tensor" | "_rebuild_tensor_v2", arguments) => self.dense(arguments, None),
            ("_rebuild_tensor_v3", arguments @ &[_, _, _, _, _, _, dtype, ..]) => {
                let dtype = self.dtype(dtype)?;
                self.dense(arguments, Some(dtype))
            }
            _ => Err(unsupported(function)),
        }
    }

    fn dtype(&self, value: Value) -> Result<StoredType> {
        let (_, name) = self.pickle.global(value).ok_or_else(malformed)?;
        StoredType::from_torch_dtype(name).ok_or_else(|| unsupported(name))
    }

    /// Reads `(storage, offset, shape, strides, ...)`. The type is the storage's unless `dtype` says otherwise.
    fn dense(&mut self, arguments: &[Value], dtype: Option<StoredType>) -> Result<(TensorInfo, View)> {
        let pickle = self.pickle;
        let &[reference, offset, shape, strides, ref rest @ ..] = arguments else { return Err(malformed()) };
        let set_flag = |&(_, value): &(Value, Value)| matches!(value, Value::Bool(true));
        if let Some(Node::Dict(flags)) = rest.last().and_then(|&last| pickle.node(last))
            && flags.iter().take(2).any(set_flag)
        {
            return Err(unsupported("a pending negation or conjugation"));
        }
        let Some(&Node::Persistent(id)) = pickle.node(reference) else { return Err(malformed()) };
        let storage = Storage::parse(pickle, id)?.ok_or_else(malformed)?;
        let mut region = (self.storage)(storage.key)?;
        if let Some((start, length)) = storage.window {
            let element = storage.dtype.size();
            region = region.part(start.saturating_mul(element), length.saturating_mul(element))?;
        }
        let (shape, strides) = pickle.counts(shape).zip(pickle.counts(strides)).ok_or_else(malformed)?;
        let dtype = dtype.unwrap_or(storage.dtype);
        let view = View::strided(&region, offset.count().ok_or_else(malformed)?, dtype.size(), &shape, &strides)?;
        self.ledger.mark_read(reference);
        Ok((TensorInfo { name: String::new(), dtype, shape, saved_on: Some(device_tag(storage.device)) }, view))
    }

    pub fn array(&mut self, value: Value) -> Result<(TensorInfo, View)> {
        let array = Array::parse(self.pickle, value);
        let array = array.ok_or_else(|| unsupported("a NumPy array of another type or byte order"))?;
        let (shape, view) = array.read(self.pickle, self.source)?;
        self.ledger.mark_read(value);
        Ok((TensorInfo { name: String::new(), dtype: array.dtype, shape, saved_on: None }, view))
    }

    /// `tensor.to(device, dtype)`.
    fn moved(&self, (info, view): (TensorInfo, View), dtype: Value, device: Value) -> Result<(TensorInfo, View)> {
        let dtype = self.dtype(dtype)?;
        let view = match (info.dtype, dtype) {
            (stored, _) if stored == dtype => view,
            // NumPy has no bf16.
            (StoredType::F32, StoredType::BF16) => view.narrowed_to_bf16(),
            (stored, _) => return Err(unsupported(&format!("a pending conversion of {stored} to {dtype}"))),
        };
        Ok((TensorInfo { dtype, saved_on: device.text().map(device_tag), ..info }, view))
    }

    /// A DTensor is saved as the part of it that one rank has, which is all of it if it is replicated or on one rank.
    fn distributed(&mut self, arguments: Value, state: Value<'a>, depth: usize) -> Result<(TensorInfo, View)> {
        let pickle = self.pickle;
        let Some(&[_class, _dtype, shape, ..]) = pickle.sequence(arguments) else { return Err(malformed()) };
        let shape = pickle.counts(shape).ok_or_else(malformed)?;
        let attributes = pickle.attributes(state)?;
        let local = find(&attributes, "_local_tensor").ok_or_else(malformed)?;
        let spec = find(&attributes, "_spec").ok_or_else(malformed)?;
        let placements = find(&pickle.attributes(pickle.state(spec))?, "placements");
        let placements = placements.and_then(|placements| pickle.sequence(placements)).ok_or_else(malformed)?;
        pickle.spend(placements.len())?;
        for &placement in placements {
            let (_, name) = pickle.class(placement).ok_or_else(malformed)?;
            // A `Partial` tensor has the whole shape, and is still to be summed over the ranks.
            if !matches!(name, "Replicate" | "Shard" | "_StridedShard") {
                return Err(sharded::dtensor(format_args!("term of a DTensor placed as {}", name.escape_debug())));
            }
        }
        let (info, view) = self.tensor(local, depth)?;
        if info.shape != shape {
            let shape = &shape[..shape.len().min(MAX_RANK)];
            return Err(sharded::dtensor(format_args!("{:?} of a {shape:?} DTensor", info.shape)));
        }
        // The mesh keeps its ranks in a tensor, which nobody will miss.
        self.ledger.unread_within(spec);
        Ok((info, view))
    }
}

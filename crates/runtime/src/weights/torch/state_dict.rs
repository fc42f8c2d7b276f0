//! Finds the tensors in a parsed pickle, and names each by its path through dicts, lists and tuples.
//!
//! A shared container is visited once for each path to it, so a short pickle can describe endless work. The walk has
//! a budget in proportion to the pickle's length.

use std::collections::BTreeMap;

use super::pickle::{Node, Pickle, Value};
use crate::weights::view::{MAX_EXPANSION, Region, View};
use crate::weights::{Contents, Format, StoredType, TensorInfo, device_tag, truncated};
use crate::{Error, Result};

const MAX_DEPTH: usize = 64;
const MAX_TENSORS: usize = 1 << 18;
/// How many times its own size a file's tensors may add up to. Tied weights share their storage.
const MAX_SHARING: usize = 64;
/// The name of a tensor that was saved alone.
const BARE_TENSOR: &str = "tensor";

/// `storage` finds the bytes of a storage from its key.
pub(super) fn read(
    pickle: &Pickle,
    format: Format,
    file_length: usize,
    mut storage: impl FnMut(&str) -> Result<Region>,
) -> Result<Contents> {
    let mut walk = Walk {
        pickle,
        storage: &mut storage,
        path: Vec::new(),
        tensors: Vec::new(),
        steps_left: 4 * pickle.opcodes + (1 << 21),
        bytes_left: file_length.saturating_mul(MAX_SHARING).saturating_add(MAX_EXPANSION),
        foreign: None,
    };
    walk.visit(pickle.root)?;
    if walk.tensors.is_empty() {
        return Err(Error::input(match walk.foreign {
            Some((module, name)) => format!(
                "it holds no tensors outside Python objects such as {module}.{name}, which are never executed. \
                 Save the model's state_dict() instead"
            ),
            None => "it holds no tensors".into(),
        }));
    }
    Ok(Contents { format, tensors: walk.tensors, metadata: BTreeMap::new(), pickle: None })
}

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
    Error::input(format!("only plain, dense tensors can be read, and this one is made with {what}"))
        .advise("Convert it in PyTorch, as with to_dense(), dequantize() or clone(), and save it again")
}

/// Whether calling this makes some kind of tensor. Those that cannot be read are errors and are not passed over.
fn makes_tensor((module, name): (&str, &str)) -> bool {
    matches!(module, "torch._utils" | "torch._tensor" | "torch.tensor") && name.starts_with("_rebuild")
        || (module, name) == ("torch.nn.parameter", "Parameter")
}

struct Walk<'p, 'a> {
    pickle: &'p Pickle<'a>,
    storage: &'p mut dyn FnMut(&str) -> Result<Region>,
    /// The keys that lead to the value being visited, each with its position in its container.
    path: Vec<(Value<'a>, usize)>,
    tensors: Vec<(TensorInfo, View)>,
    steps_left: usize,
    bytes_left: usize,
    /// The class of the first object that was passed over.
    foreign: Option<(&'a str, &'a str)>,
}

impl<'a> Walk<'_, 'a> {
    fn spend(&mut self, steps: usize) -> Result<()> {
        let left = self.steps_left.checked_sub(steps).filter(|_| self.tensors.len() < MAX_TENSORS);
        self.steps_left = left.ok_or_else(|| Error::input("its containers expand to absurdly many entries"))?;
        Ok(())
    }

    fn visit(&mut self, value: Value<'a>) -> Result<()> {
        let pickle = self.pickle;
        match pickle.node(value) {
            Some(Node::Sequence(items)) => self.visit_items(items.iter().map(|&item| (Value::Other, item))),
            Some(Node::Dict(items)) => self.visit_items(items.iter().copied()),
            Some(&Node::Call { callable, arguments, ref items, .. }) => match pickle.global(callable) {
                Some(function) if makes_tensor(function) => self.add_tensor(callable, arguments),
                Some(("collections", "OrderedDict")) => {
                    // Python 2 passes the items to the constructor, as a list of pairs.
                    let passed = pickle.sequence(arguments).and_then(|arguments| pickle.sequence(*arguments.first()?));
                    let passed = passed.unwrap_or_default().iter().map(|&pair| match pickle.sequence(pair) {
                        Some(&[key, value]) => (key, value),
                        _ => (Value::Other, Value::Other),
                    });
                    self.visit_items(passed.chain(items.iter().copied()))
                }
                class => {
                    self.foreign = self.foreign.or(class);
                    self.visit_items(items.iter().copied())
                }
            },
            _ => Ok(()),
        }
    }

    fn visit_items(&mut self, items: impl Iterator<Item = (Value<'a>, Value<'a>)>) -> Result<()> {
        if self.path.len() == MAX_DEPTH {
            return Err(Error::input(format!("its containers nest more than {MAX_DEPTH} deep, or contain themselves")));
        }
        for (position, (key, value)) in items.enumerate() {
            self.spend(1)?;
            self.path.push((key, position));
            self.visit(value)?;
            self.path.pop();
        }
        Ok(())
    }

    fn name(&self) -> String {
        let part = |&(key, position): &(Value, usize)| match key {
            Value::Text(text) => text.to_owned(),
            Value::Latin1(bytes) => bytes.iter().copied().map(char::from).collect(),
            Value::Int(number) => number.to_string(),
            Value::Float(number) => format!("{number:?}"),
            Value::Bool(true) => "True".into(),
            Value::Bool(false) => "False".into(),
            _ => position.to_string(),
        };
        if self.path.is_empty() { BARE_TENSOR.into() } else { self.path.iter().map(part).collect::<Vec<_>>().join(".") }
    }

    fn add_tensor(&mut self, callable: Value, arguments: Value) -> Result<()> {
        let name = self.name();
        self.spend(name.len())?;
        let (info, view) = self.tensor(callable, arguments, 0).map_err(|error| error.within(&name))?;
        let too_many = || Error::input("its tensors add up to absurdly many more bytes than it holds");
        self.bytes_left = self.bytes_left.checked_sub(view.length()).ok_or_else(too_many)?;
        self.tensors.push((TensorInfo { name, ..info }, view));
        Ok(())
    }

    /// Reads a call of one of PyTorch's rebuilding functions, which may wrap another.
    fn tensor(&mut self, callable: Value, arguments: Value, depth: usize) -> Result<(TensorInfo, View)> {
        let pickle = self.pickle;
        let (_, function) = pickle.global(callable).filter(|_| depth < MAX_DEPTH).ok_or_else(malformed)?;
        self.spend(1)?;
        let mut inner = |value| match pickle.node(value) {
            Some(&Node::Call { callable, arguments, .. }) => self.tensor(callable, arguments, depth + 1),
            _ => Err(malformed()),
        };
        match (function, pickle.sequence(arguments).ok_or_else(malformed)?) {
            ("_rebuild_parameter" | "_rebuild_parameter_with_state" | "Parameter", &[data, ..]) => inner(data),
            ("_rebuild_device_tensor_from_cpu_tensor", &[data, _, device, ..]) => {
                inner(data).map(|(info, view)| (TensorInfo { saved_on: device.text().map(device_tag), ..info }, view))
            }
            ("_rebuild_from_type" | "_rebuild_from_type_v2", &[callable, _, arguments, _]) => {
                self.tensor(callable, arguments, depth + 1)
            }
            ("_rebuild_tensor" | "_rebuild_tensor_v2", arguments) => self.dense(arguments, None),
            ("_rebuild_tensor_v3", arguments @ &[_, _, _, _, _, _, dtype, ..]) => {
                let (_, dtype) = pickle.global(dtype).ok_or_else(malformed)?;
                self.dense(arguments, Some(StoredType::from_torch_dtype(dtype).ok_or_else(|| unsupported(dtype))?))
            }
            _ => Err(unsupported(function)),
        }
    }

    /// Reads `(storage, offset, shape, strides, ...)`. The type is the storage's unless `dtype` says otherwise.
    fn dense(&mut self, arguments: &[Value], dtype: Option<StoredType>) -> Result<(TensorInfo, View)> {
        let pickle = self.pickle;
        let &[storage, offset, shape, strides, ref rest @ ..] = arguments else { return Err(malformed()) };
        let set_flag = |&(_, value): &(Value, Value)| matches!(value, Value::Bool(true));
        if let Some(Node::Dict(flags)) = rest.last().and_then(|&last| pickle.node(last))
            && flags.iter().take(2).any(set_flag)
        {
            return Err(unsupported("a pending negation or conjugation"));
        }
        let Some(&Node::Persistent(id)) = pickle.node(storage) else { return Err(malformed()) };
        let storage = Storage::parse(pickle, id)?.ok_or_else(malformed)?;
        let mut region = (self.storage)(storage.key)?;
        if let Some((start, length)) = storage.window {
            let element = storage.dtype.size();
            region = region.part(start.saturating_mul(element), length.saturating_mul(element))?;
        }
        let counts = |value| pickle.sequence(value)?.iter().map(|count| count.count()).collect::<Option<Vec<_>>>();
        let (shape, strides) = counts(shape).zip(counts(strides)).ok_or_else(malformed)?;
        let dtype = dtype.unwrap_or(storage.dtype);
        let view = View::strided(&region, offset.count().ok_or_else(malformed)?, dtype.size(), &shape, &strides)?;
        Ok((TensorInfo { name: String::new(), dtype, shape, saved_on: Some(device_tag(storage.device)) }, view))
    }
}

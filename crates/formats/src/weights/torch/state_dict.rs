//! Finds the tensors in a parsed pickle, and names each by its path through dicts, lists, tuples and modules.

use std::collections::{BTreeMap, HashSet};

use super::left_out::Ledger;
use super::numpy::{self, Array};
use super::objects::{dotted, find, too_many_entries};
use super::pickle::{Node, Pickle, Value};
use super::tensor::{Reader, makes_tensor};
use crate::weights::view::{MAX_EXPANSION, Region, View};
use crate::weights::{Contents, Format, LeftOut, TensorInfo, sharded};
use crate::{Error, Result};

const MAX_DEPTH: usize = 64;
const MAX_TENSORS: usize = 1 << 18;
/// How many times its own size a file's tensors may add up to. Tied weights share their storage.
const MAX_SHARING: usize = 64;
/// The name of a tensor that was saved alone.
const BARE_TENSOR: &str = "tensor";
/// The child of an activation checkpointing wrapper, which takes this part out of `state_dict()`'s names.
const CHECKPOINTED: &str = "_checkpoint_wrapped_module";

/// `source` begins with the bytes of `pickle`, and `storage` finds those of a storage from its key.
pub(super) fn read(
    pickle: &Pickle,
    source: &Region,
    format: Format,
    file_length: usize,
    mut storage: impl FnMut(&str) -> Result<Region>,
) -> Result<Contents> {
    let mut walk = Walk {
        pickle,
        reader: Reader { pickle, source, storage: &mut storage, ledger: Ledger::new(pickle) },
        path: Vec::new(),
        tensors: Vec::new(),
        bytes_left: file_length.saturating_mul(MAX_SHARING).saturating_add(MAX_EXPANSION),
    };
    walk.visit(pickle.root, 0)?;
    let tensors = walk.tensors;
    let left_out = walk.reader.ledger.left_out();
    if tensors.is_empty() {
        return Err(match left_out.first() {
            Some(first) => Error::input(format!("it holds no state dict or module, only {first}"))
                .advise("Save the model's state_dict() instead"),
            None => Error::input("it holds no tensors"),
        });
    }
    let top_level = pickle.items(pickle.root)?;
    sharded::check_deepspeed(find(&top_level, "mp_world_size").and_then(Value::count), &tensors)?;
    Ok(Contents { format, tensors, metadata: BTreeMap::new(), pickle: Some(source.clone()), left_out })
}

struct Walk<'p, 'a> {
    pickle: &'p Pickle<'a>,
    reader: Reader<'p, 'a>,
    /// The keys that lead to the value being visited, each with its position in its container.
    path: Vec<(Value<'a>, usize)>,
    tensors: Vec<(TensorInfo, View)>,
    bytes_left: usize,
}

impl<'a> Walk<'_, 'a> {
    fn visit(&mut self, value: Value<'a>, depth: usize) -> Result<()> {
        let pickle = self.pickle;
        let Some(node) = pickle.node(value) else { return Ok(()) };
        self.reader.ledger.enter(value);
        let class = pickle.class(value);
        if class.is_some_and(makes_tensor) {
            self.add(|reader| reader.tensor(value, 0))?;
            return self.pass_over(value, || "only the tensors in its attributes".into());
        }
        if numpy::is_array(pickle, value) {
            // Arrays in lists are histories and the states of random generators.
            let has_a_name = self.path.last().is_some_and(|(key, _)| key.text().is_some());
            if has_a_name && Array::parse(pickle, value).is_some() {
                return self.add(|reader| reader.array(value));
            }
            return self.pass_over(value, || "a NumPy array without a key, or of an unsupported type".into());
        }
        match class {
            Some((_, "ShardedTensor")) => return Err(sharded::sharded_tensor().within(self.name().escape_debug())),
            Some((_, "TensorReference")) => return Err(sharded::xla_reference().within(self.name().escape_debug())),
            _ => {}
        }
        if depth == MAX_DEPTH {
            return Err(Error::input(format!("its containers nest more than {MAX_DEPTH} deep, or contain themselves")));
        }
        for (position, (key, item)) in pickle.items(value)?.into_iter().enumerate() {
            self.under(key, position, |walk| walk.visit(item, depth + 1))?;
        }
        self.visit_module(value, depth)?;
        self.pass_over(value, || match (node, class) {
            (Node::Persistent(_), _) => "a storage without a shape".into(),
            (Node::Dict(_), _) => "tensors that are the keys of a dict".into(),
            (_, Some(class)) => format!("the tensors inside an object of class {}", dotted(class)),
            _ => "the tensors inside a Python object".into(),
        })
    }

    /// Follows `nn.Module.state_dict`, if `value` is a module. Any class can be one, so its attributes tell.
    fn visit_module(&mut self, value: Value<'a>, depth: usize) -> Result<()> {
        let pickle = self.pickle;
        // What `torch.compile` returns is saved as a call with the original module.
        if let (Some((_, "OptimizedModule")), Some(&[original, _])) = (pickle.class(value), pickle.arguments(value)) {
            return self.under(Value::Text("_orig_mod"), 0, |walk| walk.visit(original, depth + 1));
        }
        let attributes = pickle.attributes(pickle.state(value))?;
        let registries = ["_parameters", "_buffers", "_modules"].map(|name| find(&attributes, name));
        let [Some(parameters), Some(buffers), Some(children)] = registries else { return Ok(()) };
        let non_persistent = find(&attributes, "_non_persistent_buffers_set").unwrap_or(Value::None);
        let non_persistent: HashSet<_> =
            pickle.members(non_persistent)?.iter().filter_map(|name| name.text()).collect();

        for (position, (key, parameter)) in pickle.items(parameters)?.into_iter().enumerate() {
            self.under(key, position, |walk| walk.visit(parameter, depth + 1))?;
        }
        for (position, (key, buffer)) in pickle.items(buffers)?.into_iter().enumerate() {
            if key.text().is_some_and(|name| non_persistent.contains(name)) {
                self.under(key, position, |walk| walk.pass_over(buffer, || "a non-persistent buffer".into()))?;
            } else {
                self.under(key, position, |walk| walk.visit(buffer, depth + 1))?;
            }
        }
        for (position, (key, child)) in pickle.items(children)?.into_iter().enumerate() {
            if key.text() == Some(CHECKPOINTED) {
                self.visit(child, depth + 1)?;
            } else {
                self.under(key, position, |walk| walk.visit(child, depth + 1))?;
            }
        }
        for (position, (key, attribute)) in attributes.into_iter().enumerate() {
            if self.reader.ledger.is_entered(attribute) {
                continue;
            }
            let what = || "a module's attribute that is neither a parameter nor a buffer".into();
            self.under(key, position, |walk| walk.pass_over(attribute, what))?;
        }
        Ok(())
    }

    fn under(&mut self, key: Value<'a>, position: usize, act: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.path.push((key, position));
        act(self)?;
        self.path.pop();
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
        self.path.iter().map(part).collect::<Vec<_>>().join(".")
    }

    fn add(&mut self, read: impl FnOnce(&mut Reader<'_, 'a>) -> Result<(TensorInfo, View)>) -> Result<()> {
        if self.tensors.len() == MAX_TENSORS {
            return Err(too_many_entries());
        }
        let name = if self.path.is_empty() { BARE_TENSOR.into() } else { self.name() };
        self.pickle.spend(name.len())?;
        let (info, view) = read(&mut self.reader).map_err(|error| error.within(name.escape_debug()))?;
        let too_many = || Error::input("its tensors add up to absurdly many more bytes than it holds");
        self.bytes_left = self.bytes_left.checked_sub(view.length()).ok_or_else(too_many)?;
        self.tensors.push((TensorInfo { name, ..info }, view));
        Ok(())
    }

    /// Records `value` as left out, if it leads to data that has not been read.
    fn pass_over(&mut self, value: Value, what: impl FnOnce() -> String) -> Result<()> {
        let unread = self.reader.ledger.unread_within(value);
        if !unread.is_empty() {
            let holder = LeftOut { name: self.name(), what: what() };
            // A name can be as long as all the keys above it, and `what` as two strings of the pickle.
            self.pickle.spend(holder.name.len() + holder.what.len() / 8)?;
            self.reader.ledger.record(holder, unread);
        }
        Ok(())
    }
}

//! Looks things up in a parsed pickle.

use super::pickle::{Node, Pickle, Value};
use crate::{Error, Result};

/// Keys and their values. An item of a list has [`Value::Other`] for its key.
pub(super) type Items<'a> = Vec<(Value<'a>, Value<'a>)>;

/// The value of the key `name`. As in Python, the last one counts.
pub(super) fn find<'a>(items: &[(Value<'a>, Value<'a>)], name: &str) -> Option<Value<'a>> {
    items.iter().rfind(|(key, _)| key.text() == Some(name)).map(|&(_, value)| value)
}

impl<'a> Pickle<'a> {
    /// A shared container is read once for each path to it, so a short pickle can describe endless work. All readers
    /// draw on one budget, which is in proportion to the pickle's length.
    pub fn spend(&self, steps: usize) -> Result<()> {
        let left = self.steps_left.get().checked_sub(steps).ok_or_else(too_many_entries)?;
        self.steps_left.set(left);
        Ok(())
    }

    pub fn node(&self, value: Value) -> Option<&Node<'a>> {
        if let Value::Node(index) = value { self.nodes.get(index) } else { None }
    }

    pub fn sequence(&self, value: Value) -> Option<&[Value<'a>]> {
        if let Node::Sequence(items) = self.node(value)? { Some(items) } else { None }
    }

    /// A shape, or strides.
    pub fn counts(&self, value: Value) -> Option<Vec<usize>> {
        self.sequence(value)?.iter().map(|count| count.count()).collect()
    }

    pub fn global(&self, value: Value) -> Option<(&'a str, &'a str)> {
        let node = match self.node(value)? {
            // The legacy format saves the class of a module as `("module", class, file, source)`.
            Node::Persistent(id) => self.node(*self.sequence(*id)?.get(1)?)?,
            node => node,
        };
        if let Node::Global(module, name) = node { Some((module, name)) } else { None }
    }

    /// The module and name of the class or function that makes an object.
    pub fn class(&self, object: Value) -> Option<(&'a str, &'a str)> {
        if let Node::Call { callable, .. } = self.node(object)? { self.global(*callable) } else { None }
    }

    /// What that class or function is called with.
    pub fn arguments(&self, object: Value) -> Option<&[Value<'a>]> {
        if let Node::Call { arguments, .. } = self.node(object)? { self.sequence(*arguments) } else { None }
    }

    pub fn state(&self, object: Value) -> Value<'a> {
        if let Some(Node::Call { state, .. }) = self.node(object) { *state } else { Value::None }
    }

    /// The items of any kind of dict, list or tuple. Other values have none.
    pub fn items(&self, container: Value) -> Result<Items<'a>> {
        let mut found = Vec::new();
        match self.node(container) {
            Some(Node::Sequence(items)) => found.extend(items.iter().map(|&item| (Value::Other, item))),
            Some(Node::Dict(items)) => found.extend(items),
            Some(Node::Call { items, .. }) => {
                // Python 2 passes the items to the constructor, as a list of pairs.
                if self.class(container) == Some(("collections", "OrderedDict")) {
                    found.extend(self.first_argument(container).iter().map(|&pair| match self.sequence(pair) {
                        Some(&[key, value]) => (key, value),
                        _ => (Value::Other, Value::Other),
                    }));
                }
                found.extend(items);
            }
            _ => {}
        }
        self.spend(found.len())?;
        Ok(found)
    }

    /// The members of a set, which protocols 2 and 3 save as a call with a list.
    pub fn members(&self, set: Value) -> Result<&[Value<'a>]> {
        let members = self.sequence(set).unwrap_or_else(|| self.first_argument(set));
        self.spend(members.len())?;
        Ok(members)
    }

    fn first_argument(&self, object: Value) -> &[Value<'a>] {
        self.arguments(object).and_then(|arguments| self.sequence(*arguments.first()?)).unwrap_or_default()
    }

    /// The attributes in an object's state, which is a dict, or two if its class has slots.
    pub fn attributes(&self, state: Value<'a>) -> Result<Items<'a>> {
        let parts = match self.sequence(state) {
            Some(&[dict, slots]) => [dict, slots],
            _ => [state, Value::None],
        };
        let mut attributes = Vec::new();
        for part in parts {
            if let Some(Node::Dict(items)) = self.node(part) {
                attributes.extend(items);
            }
        }
        self.spend(attributes.len())?;
        Ok(attributes)
    }

    pub fn persistent_ids(&self) -> impl Iterator<Item = Value<'a>> {
        self.nodes.iter().filter_map(|node| if let Node::Persistent(id) = node { Some(*id) } else { None })
    }
}

pub(super) fn too_many_entries() -> Error {
    Error::input("its containers expand to absurdly many entries")
}

/// A class as it is written in a message.
pub(super) fn dotted((module, name): (&str, &str)) -> String {
    format!("{}.{}", module.escape_debug(), name.escape_debug())
}

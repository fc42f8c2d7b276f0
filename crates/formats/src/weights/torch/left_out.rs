//! Accounts for every storage and NumPy array in a pickle: each is read, or is found within something that has a name.

use super::numpy;
use super::pickle::{Node, Pickle, Value};
use crate::weights::LeftOut;

/// Each node is searched once, so data that has several holders is put down to the first.
pub(super) struct Ledger<'p, 'a> {
    pickle: &'p Pickle<'a>,
    marks: Vec<Marks>,
    /// What was passed over, and the nodes of the data within it.
    holders: Vec<(LeftOut, Vec<usize>)>,
}

#[derive(Clone, Copy, Default)]
struct Marks {
    entered: bool,
    searched: bool,
    read: bool,
}

impl<'p, 'a> Ledger<'p, 'a> {
    pub fn new(pickle: &'p Pickle<'a>) -> Self {
        Self { pickle, marks: vec![Marks::default(); pickle.nodes.len()], holders: Vec::new() }
    }

    pub fn mark_read(&mut self, data: Value) {
        if let Value::Node(index) = data {
            self.marks[index].read = true;
        }
    }

    pub fn is_entered(&self, value: Value) -> bool {
        matches!(value, Value::Node(index) if self.marks[index].entered)
    }

    /// The caller will search `value` itself, so a child that refers back to it does not take the blame for it.
    pub fn enter(&mut self, value: Value) {
        if let Value::Node(index) = value {
            self.marks[index].entered = true;
        }
    }

    /// The data that `value` leads to, if it has been neither read nor found by an earlier search.
    pub fn unread_within(&mut self, value: Value) -> Vec<usize> {
        let Value::Node(start) = value else { return Vec::new() };
        let mut unread = Vec::new();
        let mut pending = vec![start];
        while let Some(index) = pending.pop() {
            if self.marks[index].searched {
                continue;
            }
            self.marks[index].searched = true;
            if self.is_data(index) && !self.marks[index].read {
                unread.push(index);
            }
            for child in children(&self.pickle.nodes[index]) {
                if let Value::Node(child) = child
                    && !self.marks[child].entered
                {
                    pending.push(child);
                }
            }
        }
        unread
    }

    fn is_data(&self, index: usize) -> bool {
        match self.pickle.nodes[index] {
            Node::Persistent(id) => matches!(self.pickle.sequence(id), Some([Value::Text("storage"), ..])),
            _ => numpy::is_array(self.pickle, Value::Node(index)),
        }
    }

    pub fn record(&mut self, holder: LeftOut, unread: Vec<usize>) {
        self.holders.push((holder, unread));
    }

    /// Leaves off the holders whose data was all read later, under other names.
    pub fn left_out(self) -> Vec<LeftOut> {
        let still_unread = |unread: &[usize]| unread.iter().any(|&index| !self.marks[index].read);
        self.holders.into_iter().filter(|(_, unread)| still_unread(unread)).map(|(holder, _)| holder).collect()
    }
}

fn children<'a>(node: &Node<'a>) -> Vec<Value<'a>> {
    let flat = |items: &[(Value<'a>, Value<'a>)]| items.iter().flat_map(|&(key, value)| [key, value]).collect();
    match *node {
        Node::Sequence(ref items) => items.clone(),
        Node::Dict(ref items) => flat(items),
        Node::Call { callable, arguments, ref items, state } => {
            [vec![callable, arguments, state], flat(items)].concat()
        }
        Node::Global(..) | Node::Persistent(_) => Vec::new(),
    }
}

//! The prefix index: a tree with a node for each full block of tokens that some sequence has computed.

use std::collections::HashMap;
use std::sync::Arc;

pub(super) type NodeId = usize;

/// What comes before a block.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::engine) enum Prefix {
    /// Nothing. Sequences share only under the same salt, and on the same side of every switch of RoPE's frequencies.
    Root {
        salt: Option<Arc<str>>,
        rope_switch: usize,
    },
    Node(NodeId),
}

/// A block by its tokens and all before them. Keys are compared whole, so two prompts with equal hashes share nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::engine) struct Key {
    pub(super) after: Prefix,
    pub(super) tokens: Arc<[u32]>,
}

#[derive(Debug)]
struct Node {
    key: Key,
    /// In each pool, the unit that holds this block, or the state after it.
    units: Vec<Option<u32>>,
    /// Its children, its units, and the sequences that end at it. It leaves the tree with the last of them.
    uses: usize,
}

#[derive(Debug, Default)]
pub(super) struct PrefixIndex {
    ids: HashMap<Key, NodeId>,
    nodes: Vec<Node>,
    vacant: Vec<NodeId>,
}

impl PrefixIndex {
    pub fn find(&self, key: &Key) -> Option<NodeId> {
        self.ids.get(key).copied()
    }

    pub fn unit(&self, node: NodeId, pool: usize) -> Option<u32> {
        self.nodes[node].units[pool]
    }

    /// Moves a sequence's use of `key.after` on to the node of `key`, which is made if it is new.
    pub fn descend(&mut self, key: Key, pools: usize) -> NodeId {
        if let Some(node) = self.find(&key) {
            self.nodes[node].uses += 1;
            self.release(&key.after);
            return node;
        }
        // The sequence's use of the parent becomes the child's.
        let node = Node { key: key.clone(), units: vec![None; pools], uses: 1 };
        let id = self.vacant.pop().unwrap_or(self.nodes.len());
        match self.nodes.get_mut(id) {
            Some(place) => *place = node,
            None => self.nodes.push(node),
        }
        self.ids.insert(key, id);
        id
    }

    /// Gives `node` a unit of `pool`, and returns whether it took it. It keeps one that it has.
    pub fn attach(&mut self, node: NodeId, pool: usize, unit: u32) -> bool {
        let Node { units, uses, .. } = &mut self.nodes[node];
        let is_new = units[pool].is_none();
        units[pool].get_or_insert(unit);
        *uses += usize::from(is_new);
        is_new
    }

    pub fn detach(&mut self, node: NodeId, pool: usize) {
        self.nodes[node].units[pool] = None;
        self.release(&Prefix::Node(node));
    }

    pub fn retain(&mut self, prefix: &Prefix) {
        if let Prefix::Node(node) = prefix {
            self.nodes[*node].uses += 1;
        }
    }

    pub fn release(&mut self, prefix: &Prefix) {
        let id_of = |prefix: &Prefix| if let Prefix::Node(id) = prefix { Some(*id) } else { None };
        let mut next = id_of(prefix);
        while let Some(id) = next.take() {
            let node = &mut self.nodes[id];
            node.uses -= 1;
            if node.uses == 0 {
                self.ids.remove(&node.key);
                self.vacant.push(id);
                next = id_of(&node.key.after);
            }
        }
    }

    /// Whether every node is there for a unit, its own or a descendant's, as it must be once no sequence is left.
    #[cfg(test)]
    pub fn has_no_leftovers(&self) -> bool {
        let children = |id| self.ids.keys().filter(|key| key.after == Prefix::Node(id)).count();
        self.ids.values().all(|&id| self.nodes[id].uses == children(id) + self.nodes[id].units.iter().flatten().count())
    }
}

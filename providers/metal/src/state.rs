//! A recurrent layer's state, as an array for each slot in use.
//!
//! Arrays never change, so a step replaces a slot's handle, and a slot that a sequence only starts from stays as it is.

use std::collections::HashMap;
use std::rc::Rc;

use opsel_ops::{DType, Result, StateLayout, StateStore};

use crate::mlx::{Array, Stream};

pub(crate) struct States {
    stream: Rc<Stream>,
    elements: usize,
    /// In `f32`, and in whichever shape its provider left each.
    slots: HashMap<usize, Array>,
}

impl States {
    pub fn new(stream: Rc<Stream>, layout: &StateLayout) -> Self {
        Self { stream, elements: layout.shape.elements(), slots: HashMap::new() }
    }

    /// The state in `slot`, or zeros without one.
    pub fn get(&self, slot: Option<u32>, shape: &[usize]) -> Result<Array> {
        match slot.and_then(|slot| self.slots.get(&(slot as usize))) {
            Some(state) => self.stream.reshape(state, shape),
            None => self.stream.zeros(shape, DType::F32),
        }
    }

    pub fn set(&mut self, slot: u32, state: Array) {
        self.slots.insert(slot as usize, state);
    }
}

impl StateStore for States {
    fn read(&self, slot: usize) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.elements];
        if let Some(state) = self.slots.get(&slot) {
            self.stream.read(state, bytemuck::cast_slice_mut(&mut values))?;
        }
        Ok(values)
    }

    fn write(&mut self, slot: usize, values: &[f32]) -> Result<()> {
        self.slots.insert(slot, Array::of_floats(values, &[values.len()])?);
        Ok(())
    }
}

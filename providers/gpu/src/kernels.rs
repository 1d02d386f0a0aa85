//! Makes a pipeline from a kernel's template, once for each variant of it.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use minijinja::{Environment, Value, context};
use opsel_ops::{Error, Result};
use serde::Serialize;

use crate::matrix::Element;
use crate::stream::Stream;
use crate::{adapter, validation};

/// The workgroups in a row of the grid. More of them start further rows, since a dimension holds only 65,535.
pub const GRID_WIDTH: usize = 1 << 15;

macro_rules! templates {
    ($($name:ident)*) => {
        &[$((concat!(stringify!($name), ".wgsl"), include_str!(concat!("../kernels/", stringify!($name), ".wgsl")))),*]
    };
}

const TEMPLATES: &[(&str, &str)] = templates!(
    prelude formats products recurrent argmax attention causal_conv cooperative delta_rule elementwise few_rows lookup
    merge_splits mix move_state norm rope route row_scales store tiled
);

/// Which rows of an operand a dispatch needs.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub enum Axis {
    /// Those of the dispatch's own rows, which are usually tokens. An operand of one row serves for all of them.
    Rows,
    /// Those of the dispatch's outputs, as with the weight of a product.
    Outputs,
    /// Any, so each piece gets a dispatch.
    Any,
    /// Its only row.
    Whole,
}

impl Axis {
    /// What a kernel is told of the bound piece.
    pub fn fields(self) -> &'static [&'static str] {
        match self {
            Self::Whole => &[],
            Self::Rows => &["first", "stride"],
            Self::Outputs | Self::Any => &["first", "stride", "end"],
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Operand {
    pub name: &'static str,
    pub axis: Axis,
    pub element: Element,
    pub writes: bool,
}

/// A value for a template.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(untagged)]
pub enum Define {
    Flag(bool),
    Count(usize),
    Name(&'static str),
}

/// All that a kernel's source depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Variant {
    pub kernel: &'static str,
    pub lanes: usize,
    pub defines: Vec<(&'static str, Define)>,
    pub operands: Vec<Operand>,
    /// The names and types of the kernel's own numbers.
    pub numbers: Vec<(&'static str, &'static str)>,
}

impl Variant {
    /// What a kernel is told of its dispatch. Its numbers are these, those of each operand, and then its own.
    pub fn header(&self) -> &'static [&'static str] {
        let all = &["groups", "sweep", "first_row", "end_row", "first_output", "end_output"];
        if self.operands.iter().any(|operand| operand.axis == Axis::Outputs) { all } else { &all[..4] }
    }

    fn all_numbers(&self) -> Vec<(String, &'static str)> {
        let fields =
            self.operands.iter().flat_map(|it| it.axis.fields().iter().map(|field| format!("{}_{field}", it.name)));
        let words = self.header().iter().map(|name| name.to_string()).chain(fields).map(|name| (name, "u32"));
        words.chain(self.numbers.iter().map(|&(name, kind)| (name.to_owned(), kind))).collect()
    }
}

#[derive(Clone)]
pub struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

pub struct Kernels {
    templates: Environment<'static>,
    compiled: RefCell<HashMap<Variant, Pipeline>>,
    translates: bool,
}

impl Kernels {
    /// The built-in templates, or those in `folder`.
    pub fn new(subgroups: bool, folder: Option<PathBuf>, translates: bool) -> Self {
        let mut templates = Environment::new();
        templates.set_trim_blocks(true);
        templates.set_lstrip_blocks(true);
        templates.add_global("subgroups", subgroups);
        templates.add_global("grid_width", GRID_WIDTH);
        match folder {
            Some(folder) => templates.set_loader(minijinja::path_loader(folder)),
            None => templates.set_loader(|name| Ok(TEMPLATES.iter().find(|it| it.0 == name).map(|it| it.1.to_owned()))),
        }
        Self { templates, compiled: RefCell::default(), translates }
    }

    pub fn count(&self) -> usize {
        self.compiled.borrow().len()
    }

    pub fn pipeline(&self, stream: &Stream, variant: &Variant) -> Result<Pipeline> {
        if let Some(pipeline) = self.compiled.borrow().get(variant) {
            return Ok(pipeline.clone());
        }
        let failed = |why: String| Error::device(format!("the kernel `{}` does not compile: {why}", variant.kernel));
        let source = self.source(variant).map_err(|error| failed(format!("{error:#}")))?;
        if self.translates {
            validation::translate(&source).map_err(failed)?;
        }
        let module = stream.guarded(|| adapter::shader_module(&stream.device, variant.kernel, &source));
        // wgpu's own error does not say what is wrong with the source.
        let module = module.map_err(|error| validation::translate(&source).err().map_or(error, failed))?;
        let pipeline = stream.guarded(|| link(&stream.device, variant, &module))?;
        self.compiled.borrow_mut().insert(variant.clone(), pipeline.clone());
        Ok(pipeline)
    }

    fn source(&self, variant: &Variant) -> Result<String, minijinja::Error> {
        let operand = |&Operand { name, axis, element, writes }: &Operand| {
            let (element, format) = match element {
                Element::Float => ("f32", None),
                Element::Word => ("u32", None),
                Element::FloatQuad => ("vec4f", None),
                Element::WordQuad => ("vec4u", None),
                Element::Packed(format) => ("vec4u", Some(format.layout())),
            };
            context! { name, axis, element, writes, format }
        };
        let operands: Vec<_> = variant.operands.iter().map(operand).collect();
        let defines = Value::from_serialize(variant.defines.iter().copied().collect::<BTreeMap<_, _>>());
        let (Variant { kernel, lanes, .. }, numbers) = (variant, variant.all_numbers());
        self.templates.get_template("prelude.wgsl")?.render(context! { kernel, lanes, operands, numbers, ..defines })
    }
}

fn link(device: &wgpu::Device, variant: &Variant, module: &wgpu::ShaderModule) -> Pipeline {
    let (label, entry) = (Some(variant.kernel), |(operand, binding): (&Operand, u32)| {
        let ty = wgpu::BufferBindingType::Storage { read_only: !operand.writes };
        let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
        wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
    });
    let entries: Vec<_> = variant.operands.iter().zip(0..).map(entry).collect();
    let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
    let immediate_size = 4 * variant.all_numbers().len() as u32;
    let descriptor = wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&layout)], immediate_size };
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&device.create_pipeline_layout(&descriptor)),
        module,
        entry_point: None,
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    });
    Pipeline { pipeline, layout }
}

//! The Jinja of chat templates: the dialect of `transformers`, with all work counted.
//!
//! A template is a stranger's program, and one instruction of minijinja's can take all the memory or run for hours. So
//! [`rewrite`] turns each operator that might into a filter of ours, and every filter, method and function is charged to
//! the [`meter`] before it runs.

mod builtins;
mod meter;
mod operators;
mod python;
mod rewrite;
mod strings;

use std::sync::OnceLock;
use std::thread;

use minijinja::{Environment, Error, Value};

use self::python::invalid;

/// Real templates take a few hundred instructions a message. This stops one that never ends.
const FUEL: u64 = 2_000_000;
/// Enough for the deepest syntax and the deepest calls that a template may have, in a build without optimisation.
const STACK_BYTES: usize = 32 << 20;
const NAME: &str = "template";

/// A template, which is compiled when it is first rendered.
#[derive(Debug)]
pub(super) struct Program {
    source: String,
    compiled: OnceLock<Environment<'static>>,
}

impl Program {
    pub(super) fn new(source: &str) -> Self {
        Self { source: source.to_owned(), compiled: OnceLock::new() }
    }

    pub(super) fn source(&self) -> &str {
        &self.source
    }

    /// The larger the `input_bytes` in its variables, the more work it may do.
    pub(super) fn render(&self, variables: Value, input_bytes: usize) -> Result<String, Error> {
        let render = || {
            meter::start(input_bytes);
            self.compile()?.get_template(NAME)?.render(variables)
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, render);
            let thread = thread.map_err(|error| invalid(format!("cannot start a thread: {error}")))?;
            thread.join().unwrap_or_else(|_| Err(invalid("it made the template engine panic")))
        })
    }

    fn compile(&self) -> Result<&Environment<'static>, Error> {
        if let Some(compiled) = self.compiled.get() {
            return Ok(compiled);
        }
        let mut jinja = Environment::empty();
        jinja.set_fuel(Some(FUEL));
        // With it, an error prints every variable that its line names, at any size.
        jinja.set_debug(false);
        jinja.set_formatter(|out, _, value| {
            meter::read(value)?;
            Ok(out.write_str(&python::text(value)?)?)
        });
        builtins::add_to(&mut jinja);
        operators::add_to(&mut jinja);
        jinja.add_template_owned(NAME, rewrite::metered(&self.source)?)?;
        Ok(self.compiled.get_or_init(|| jinja))
    }
}

#[cfg(test)]
mod tests;

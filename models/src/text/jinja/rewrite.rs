//! Writes a template anew from its syntax tree, with [`operators`](super::operators) in place of minijinja's own.
//! Each statement stays on its line, so errors point into the original.

use minijinja::Error;
use minijinja::machinery::ast::{
    BinOp, BinOpKind, Call, CallArg, CompareOpKind, Expr, IfCond, Macro, Stmt, UnaryOpKind,
};
use minijinja::machinery::{Span, Token, WhitespaceConfig, parse, tokenize};
use minijinja::syntax::SyntaxConfig;

use super::NAME;
use super::python::invalid;

const MAX_BYTES: usize = 1 << 20;
/// The tokens of one tag, and the `elif`s of a template: the parser recurses for each.
const MAX_CHAIN: usize = 2000;
const DICT_METHODS: [&str; 5] = ["copy", "get", "items", "keys", "values"];
const WHITESPACE: WhitespaceConfig =
    WhitespaceConfig { keep_trailing_newline: false, lstrip_blocks: true, trim_blocks: true };

pub(super) fn metered(source: &str) -> Result<String, Error> {
    if source.len() > MAX_BYTES {
        return Err(invalid(format!("it has {} bytes, and the limit is {MAX_BYTES}", source.len())));
    }
    let source = portable(source);
    check_depth(&source)?;
    let mut writer = Writer { source: &source, text: String::new(), line: 1 };
    writer.statement(&parse(&source, NAME, SyntaxConfig, WHITESPACE)?)?;
    Ok(writer.text)
}

/// Does what Python's Jinja does and minijinja does not: it reads CR and CRLF as a newline, and in `transformers` it
/// has a `generation` block that only marks text for training.
fn portable(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rewrite = |piece: &str| match piece.split_once("%}") {
        Some((tag, rest)) => match tag.trim_matches(['-', '+', ' ']) {
            "generation" => format!("{}%}}{rest}", tag.replace("generation", "if true")),
            "endgeneration" => format!("{}%}}{rest}", tag.replace("endgeneration", "endif")),
            _ => piece.to_owned(),
        },
        None => piece.to_owned(),
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

fn check_depth(source: &str) -> Result<(), Error> {
    let (mut in_tag, mut branches) = (0, 0);
    // The parser reports a bad token.
    for (token, _) in tokenize(source, false, SyntaxConfig, WHITESPACE).map_while(Result::ok) {
        in_tag = if matches!(token, Token::VariableStart | Token::BlockStart | Token::TemplateData(_)) {
            0
        } else {
            in_tag + 1
        };
        branches += usize::from(matches!(token, Token::Ident("elif")));
        if in_tag.max(branches) > MAX_CHAIN {
            return Err(invalid(format!("it has more than {MAX_CHAIN} tokens in one tag, or as many elifs")));
        }
    }
    Ok(())
}

struct Writer<'a> {
    source: &'a str,
    text: String,
    line: u16,
}

impl Writer<'_> {
    fn statement(&mut self, statement: &Stmt) -> Result<(), Error> {
        match statement {
            Stmt::Template(it) => self.body(&it.children)?,
            Stmt::EmitRaw(it) => self.write(it.span(), "{{", &quoted(it.raw), "}}"),
            Stmt::EmitExpr(it) => self.write(it.span(), "{{", &self.expression(&it.expr), "}}"),
            Stmt::IfCond(it) => self.branches(it.span(), "if", it)?,
            Stmt::ForLoop(it) => {
                let filter = it.filter_expr.iter().map(|filter| format!(" if {}", self.operand(filter)));
                let rest: String = filter.chain(it.recursive.then(|| " recursive".to_owned())).collect();
                self.tag(
                    it.span(),
                    &format!("for {} in {}|_iterated{rest}", target(&it.target), self.operand(&it.iter)),
                );
                self.body(&it.body)?;
                self.text += "{% else %}";
                self.body(&it.else_body)?;
                self.text += "{% endfor %}";
            }
            Stmt::Set(it) => {
                let stored = if matches!(it.target, Expr::GetAttr(_)) { "|_stored" } else { "" };
                self.tag(it.span(), &format!("set {} = {}{stored}", target(&it.target), self.operand(&it.expr)));
            }
            Stmt::SetBlock(it) => {
                let filter = it.filter.as_ref().map_or(String::new(), |filter| format!("|{}", self.expression(filter)));
                self.block(it.span(), "set", &(target(&it.target) + &filter), &it.body)?;
            }
            Stmt::WithBlock(it) => {
                let assignment = |(to, value): &(Expr, Expr)| format!("{} = {}", target(to), self.expression(value));
                self.block(it.span(), "with", &list(&it.assignments, assignment), &it.body)?;
            }
            Stmt::FilterBlock(it) => self.block(it.span(), "filter", &self.expression(&it.filter), &it.body)?,
            Stmt::Macro(it) => {
                self.block(it.span(), "macro", &format!("{}{}", it.name, self.parameters(it)), &it.body)?
            }
            Stmt::CallBlock(it) => {
                let head = format!("{} {}", self.parameters(&it.macro_decl), self.call(&it.call));
                self.block(it.span(), "call", &head, &it.macro_decl.body)?;
            }
            Stmt::Do(it) => self.tag(it.span(), &format!("do {}", self.call(&it.call))),
            Stmt::Continue(it) => self.tag(it.span(), "continue"),
            Stmt::Break(it) => self.tag(it.span(), "break"),
            _ => return Err(invalid("it has autoescape, block, extends, import or include, which are not supported")),
        }
        Ok(())
    }

    fn body(&mut self, statements: &[Stmt]) -> Result<(), Error> {
        statements.iter().try_for_each(|statement| self.statement(statement))
    }

    fn block(&mut self, span: Span, keyword: &str, head: &str, body: &[Stmt]) -> Result<(), Error> {
        self.tag(span, &format!("{keyword} {head}"));
        self.body(body)?;
        self.tag(span, &format!("end{keyword}"));
        Ok(())
    }

    fn branches(&mut self, span: Span, keyword: &str, branch: &IfCond) -> Result<(), Error> {
        self.tag(span, &format!("{keyword} {}", self.operand(&branch.expr)));
        self.body(&branch.true_body)?;
        match &branch.false_body[..] {
            [Stmt::IfCond(next)] => self.branches(next.span(), "elif", next),
            otherwise => {
                self.text += "{% else %}";
                self.body(otherwise).map(|()| self.text += "{% endif %}")
            }
        }
    }

    fn tag(&mut self, span: Span, inside: &str) {
        self.write(span, "{%", inside, "%}");
    }

    fn write(&mut self, span: Span, open: &str, inside: &str, close: &str) {
        let newlines = "\n".repeat(span.start_line.saturating_sub(self.line).into());
        self.line = self.line.max(span.start_line);
        self.text += &format!("{open}{newlines} {inside} {close}");
    }

    fn parameters(&self, declared: &Macro) -> String {
        let defaults = declared.defaults.iter().map(|default| format!("={}", self.expression(default)));
        let required = (declared.defaults.len()..declared.args.len()).map(|_| String::new());
        let parameters: Vec<_> = declared.args.iter().zip(required.chain(defaults)).collect();
        format!("({})", list(&parameters, |(name, default)| target(name) + default))
    }

    fn expression(&self, expression: &Expr) -> String {
        match expression {
            Expr::Var(it) => it.id.to_owned(),
            Expr::Const(it) => it.value.as_str().map_or_else(|| format!("{:?}", it.value), quoted),
            Expr::GetAttr(it) if DICT_METHODS.contains(&it.name) => {
                format!("({}|_method({}))", self.operand(&it.expr), quoted(it.name))
            }
            Expr::GetAttr(it) => format!("{}.{}", self.primary(&it.expr), it.name),
            Expr::GetItem(it) => format!("{}|_item({})", self.operand(&it.expr), self.expression(&it.subscript_expr)),
            Expr::Slice(it) => {
                let bound = |bound: &&Option<Expr>| bound.as_ref().map_or("none".to_owned(), |it| self.expression(it));
                format!("{}|_slice({})", self.operand(&it.expr), list(&[&it.start, &it.stop, &it.step], bound))
            }
            Expr::List(it) => {
                // The tree does not tell a tuple from a list. A bare tuple's span starts at its second item.
                let (before, own) = self.source.split_at(it.span().start_offset as usize);
                let first = it.items.first().map(|first| first.span().start_offset as usize);
                let is_list = own.starts_with('[') && first.is_none_or(|first| first >= before.len());
                let tuple = if is_list { "" } else { "|_tuple" };
                format!("[{}]|_read{tuple}", list(&it.items, |item| self.expression(item)))
            }
            Expr::Map(it) => {
                let entries: Vec<_> = it.keys.iter().zip(&it.values).collect();
                let entry =
                    |(key, value): &(&Expr, &Expr)| format!("{}: {}", self.operand(key), self.expression(value));
                format!("{{ {} }}|_read", list(&entries, entry))
            }
            Expr::UnaryOp(it) => match it.op {
                UnaryOpKind::Not => format!("not {}", self.operand(&it.expr)),
                UnaryOpKind::Neg => format!("-({})", self.expression(&it.expr)),
            },
            Expr::BinOp(it) => self.binary(it),
            Expr::Compare(it) => {
                let orders = it.ops.iter().all(|step| comparison(&step.op).starts_with(['<', '>']));
                let side = |side| self.operand(side) + if orders { "|_ordered" } else { "|_read" };
                let steps = it.ops.iter().map(|step| format!(" {} {}", comparison(&step.op), side(&step.expr)));
                side(&it.expr) + &steps.collect::<String>()
            }
            Expr::IfExpr(it) => {
                let otherwise =
                    it.false_expr.as_ref().map_or(String::new(), |it| format!(" else {}", self.expression(it)));
                format!("{} if {}{otherwise}", self.operand(&it.true_expr), self.operand(&it.test_expr))
            }
            Expr::Filter(it) => {
                let subject = it.expr.as_ref().map_or(String::new(), |subject| self.operand(subject) + "|");
                format!("{subject}{}({})", it.name, self.arguments(&it.args, ""))
            }
            Expr::Test(it) => {
                let reads = !it.args.is_empty() || matches!(it.name, "lower" | "upper");
                let subject = if reads { self.read(&it.expr) } else { self.operand(&it.expr) };
                format!("{subject} is {}({})", it.name, self.arguments(&it.args, "|_read"))
            }
            Expr::Call(it) => self.call(it),
        }
    }

    /// An expression that a filter may follow.
    fn operand(&self, expression: &Expr) -> String {
        let is_loose = match expression {
            Expr::BinOp(it) => !matches!(it.op, BinOpKind::Add | BinOpKind::Mul | BinOpKind::Concat),
            Expr::UnaryOp(_) | Expr::Compare(_) | Expr::IfExpr(_) | Expr::Test(_) => true,
            _ => false,
        };
        if is_loose { format!("({})", self.expression(expression)) } else { self.expression(expression) }
    }

    /// An expression that a dot or a call may follow.
    fn primary(&self, expression: &Expr) -> String {
        let is_tight = matches!(expression, Expr::Var(_) | Expr::GetAttr(_) | Expr::Call(_));
        if is_tight { self.expression(expression) } else { format!("({})", self.expression(expression)) }
    }

    fn read(&self, expression: &Expr) -> String {
        self.operand(expression) + "|_read"
    }

    fn binary(&self, BinOp { op, left, right }: &BinOp) -> String {
        let filter = |name| format!("{}|{name}({})", self.operand(left), self.expression(right));
        let native = |sign| format!("{} {sign} {}", self.read(left), self.read(right));
        let ordered = |sign| format!("{} {sign} 0", filter("_compare"));
        let divided = |sign| format!("{}|_divide('{sign}', {})", self.operand(left), self.expression(right));
        // A long chain stays flat, since the parser limits how deep parentheses nest.
        let logical = |word| match left {
            Expr::BinOp(inner) if std::mem::discriminant(&inner.op) == std::mem::discriminant(op) => {
                format!("{} {word} {}", self.binary(inner), self.operand(right))
            }
            _ => format!("{} {word} {}", self.operand(left), self.operand(right)),
        };
        match op {
            BinOpKind::Add => filter("_add"),
            BinOpKind::Mul => filter("_multiply"),
            BinOpKind::Concat => filter("_concat"),
            // The library folds `1 and 0` to false, and not to 0.
            BinOpKind::ScAnd => logical("and") + "|_unfolded",
            BinOpKind::ScOr => logical("or"),
            BinOpKind::Eq => native("=="),
            BinOpKind::Ne => native("!="),
            BinOpKind::Lt => ordered("<"),
            BinOpKind::Lte => ordered("<="),
            BinOpKind::Gt => ordered(">"),
            BinOpKind::Gte => ordered(">="),
            BinOpKind::In => native("in"),
            BinOpKind::Sub => native("-"),
            BinOpKind::Div => divided("/"),
            BinOpKind::FloorDiv => divided("//"),
            BinOpKind::Rem => divided("%"),
            BinOpKind::Pow => native("**"),
        }
    }

    /// The two calls that a loop answers itself pass no filter or method of ours.
    fn call(&self, call: &Call) -> String {
        let filter = match &call.expr {
            Expr::Var(function) if function.id == "loop" => "|_iterated",
            Expr::GetAttr(method) if method.name == "changed" => "|_read",
            _ => "",
        };
        let callee = match &call.expr {
            Expr::GetAttr(method) => format!("{}.{}", self.primary(&method.expr), method.name),
            function => self.primary(function),
        };
        format!("{callee}({})", self.arguments(&call.args, filter))
    }

    fn arguments(&self, arguments: &[CallArg], filter: &str) -> String {
        list(arguments, |argument| match argument {
            CallArg::Pos(value) => self.operand(value) + filter,
            CallArg::Kwarg(name, value) => format!("{name}={}{filter}", self.operand(value)),
            CallArg::PosSplat(values) => format!("*{}|list", self.operand(values)),
            CallArg::KwargSplat(values) => format!("**{}", self.read(values)),
        })
    }
}

/// What is assigned to: a name, a namespace's attribute, or a tuple of those.
fn target(expression: &Expr) -> String {
    match expression {
        Expr::List(it) => format!("({})", it.items.iter().map(|item| target(item) + ", ").collect::<String>()),
        Expr::GetAttr(it) => format!("{}.{}", target(&it.expr), it.name),
        Expr::Var(it) => it.id.to_owned(),
        // The parser makes no other, and would refuse this.
        _ => String::new(),
    }
}

fn comparison(kind: &CompareOpKind) -> &'static str {
    match kind {
        CompareOpKind::Eq => "==",
        CompareOpKind::Ne => "!=",
        CompareOpKind::Lt => "<",
        CompareOpKind::Lte => "<=",
        CompareOpKind::Gt => ">",
        CompareOpKind::Gte => ">=",
        CompareOpKind::In => "in",
        CompareOpKind::NotIn => "not in",
    }
}

fn list<T>(items: &[T], write: impl Fn(&T) -> String) -> String {
    items.iter().map(write).collect::<Vec<_>>().join(", ")
}

fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

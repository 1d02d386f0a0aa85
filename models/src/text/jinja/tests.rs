use std::collections::BTreeMap;

use opsel_ops::Result;

use super::builtins::strftime;
use crate::{ChatTemplate, Message};

fn render(source: &str) -> Result<String> {
    let special_tokens = BTreeMap::from([("eos_token".to_owned(), "</s>".to_owned())]);
    let messages = [Message::new("system", "x"), Message::new("user", " a-<b> ")];
    ChatTemplate::new("template".to_owned(), source, special_tokens).render(&messages)
}

#[track_caller]
fn assert_refused(source: &str, cause: &str) {
    let error = render(source).expect_err(source).to_string();
    assert!(error.contains(cause), "{source:.200}: {error}");
}

#[test]
fn templates_have_the_dialect_of_transformers() {
    let source = "{% for m in messages[::-1] %}\r\n  {%- generation %}{{ m['content'].strip().split('-')[-1] }}\
                  {% endgeneration -%}\r\n  {% endfor %}\r\n{% if tools is none and add_generation_prompt %}\
                  {{ eos_token }}{% endif %}";
    assert_eq!(render(source).unwrap(), "<b>x</s>");
}

#[test]
fn an_error_names_its_line_in_the_original() {
    assert_refused(
        "a\n{# b\n #}\n{% if true %}\n{{ raise_exception('roles must alternate') }}{% endif %}",
        "template:5",
    );
    assert_refused("{{ raise_exception('roles must alternate') }}", "roles must alternate");
}

#[test]
fn what_python_refuses_is_refused() {
    assert_refused("{% for tool in tools %}{% endfor %}", "none is not iterable");
    assert_refused("{{ tools | join }}", "none is not iterable");
    assert_refused("{{ ', '.join([1]) }}", "only strings");
    assert_refused("{{ 'a' + 1 }}", "cannot use +");
    assert_refused("{{ 'a' + missing }}", "cannot use +");
    assert_refused("{{ 1 / 0 }}", "cannot use /");
    assert_refused("{{ 1 % 0 }}", "cannot use %");
    for comparison in ["none > 0", "missing < 1", "1 < 'a'", "0 < tools < 2"] {
        assert_refused(&format!("{{{{ {comparison} }}}}"), "cannot order");
    }
    assert_refused("{{ messages | map(attribute='role') | tojson }}", "needs `| list`");
    assert_refused("{{ 'a' | zip('b') }}", "zip");
}

#[test]
fn each_way_to_exhaust_the_machine_meets_a_limit() {
    let repeat = |start: &str, next: &str| {
        format!(
            "{{% set ns = namespace(x={start}) %}}{{% for _ in range(99999) %}}{{% set ns.x = {next} %}}{{% endfor %}}"
        )
    };
    let big = |expression: &str| format!("{{% set s = 'x\n' * 500000 %}}{{{{ ({expression}) | length }}}}");
    for source in [
        repeat("'x'", "ns.x ~ ns.x"),
        repeat("'x'", "ns.x + ns.x"),
        repeat("[1]", "ns.x + ns.x"),
        repeat("[1]", "[ns.x, ns.x]"),
        repeat("'x'", "ns.x | tojson"),
        repeat("0", "range(99999) | length"),
        repeat("'x' * 9999999", "ns.x if ns.x[-1] else 0"),
        repeat("'x' * 9999999", "ns.x if 'y' not in ns.x else 0"),
        big("s.replace('x', s)"),
        big("s | replace('', s)"),
        big("s.join(s)"),
        big("s | join(s)"),
        big("s | indent(width=99999)"),
        big("[s] | map('indent', 99999) | list"),
        big("s | select('in', s) | list"),
        big("range(999) | tojson(indent=s)"),
        big("('{0}' * 999).format(s)"),
        big("'%9999999999d' | format(1)"),
        big("[1] | batch(9999999999, 0)"),
        big("[1] * 9999999999999"),
        big("'x' * 9999999999"),
        "{% set s = 'x' * 999999 %}{% set t %}{% for _ in range(9999) %}{{ s }}{% endfor %}{% endset %}".to_owned(),
    ] {
        assert_refused(&source, "more text and items than its limit");
    }
    assert_refused(&repeat("[]", "[[[[ns.x]]]]"), "nests too deeply");
    assert_refused(&repeat("0", "ns"), "a namespace cannot be stored");
    assert_refused(&repeat("0", "[loop]"), "a loop cannot be stored");
    assert_refused("{% macro f() %}{% endmacro %}{{ namespace(x=f).x }}", "a macro cannot be stored");
    assert_refused("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion");
    assert_refused("{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "fuel");
    assert_refused(&format!("{{{{ {}x }}}}", "not ".repeat(9999)), "tokens in one tag");
    assert_refused(&format!("{{% if x %}}{}{{% endif %}}", "{% elif x %}".repeat(9999)), "elifs");
    assert_refused("{{ 'x' * 999999 }}", "it wrote 999999 bytes");
}

#[test]
fn the_deepest_syntax_within_the_limits_renders() {
    assert_eq!(render(&format!("{{{{ 0{} }}}}", " + 1".repeat(990))).unwrap(), "990");
    assert_eq!(render(&format!("{{{{ {}1 }}}}", "x or ".repeat(990))).unwrap(), "1");
    assert_eq!(render(&format!("{{% if x %}}{}{{% else %}}a{{% endif %}}", "{% elif x %}".repeat(2000))).unwrap(), "a");
}

#[test]
fn dates_are_formatted_as_the_date_command_does() {
    let date = |now: &str, format: &str| strftime(now.parse().unwrap(), format).unwrap();
    assert_eq!(date("2024-02-29T12:34:56Z", "%a %d %b %Y %H:%M:%S"), "Thu 29 Feb 2024 12:34:56");
    assert_eq!(date("2025-03-04T15:06:00+09:00", "%B %-d, %Y %-I %p %j %e 100%"), "March 4, 2025 3 PM 063  4 100%");
    assert_eq!(render("{{ strftime_now('%Y') | length }}").unwrap(), "4");
}

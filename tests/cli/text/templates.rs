//! Templates render as in Jinja2, and within limits.

use super::*;

const GREET: &str = "generate model --prompt hi --max-tokens 1";

#[test]
fn templates_render_as_in_jinja2() {
    for (snippet, expected) in reference("snippets").as_object().unwrap() {
        assert_eq!(prompt_text(&with_template(snippet).json(GREET)["outputs"][0]), *expected, "{snippet}");
    }
}

#[test]
fn a_message_that_the_template_leaves_out_is_refused() {
    let sandbox = with_template("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}");
    sandbox.says(&format!("{GREET} --system brief"), 2, &["leaves out message 1", "system"]);
}

#[test]
fn a_templates_work_memory_depth_and_output_are_bounded() {
    let repeated = |first: &str, step: &str, times: usize, last: &str| {
        format!(
            "{{% set n = namespace(x={first}) %}}{{% for i in range({times}) %}}{{% set n.x = {step} %}}{{% endfor %}}{last}"
        )
    };
    for (template, words) in [
        ("{% for i in range(3000) %}{% for j in range(3000) %}{% endfor %}{% endfor %}a".into(), "steps"),
        (repeated("'a'", "n.x ~ n.x", 29, "a"), "MB"),
        ("{{ range(1000) | list | tojson(indent=' ' * 400000) | length }}".into(), "MB"),
        ("{{ '{:300000000}'.format(1) | length }}".into(), "MB"),
        ("{{ ' ' * 40000000 }}".into(), "32 MiB"),
        (repeated("[]", "[n.x]", 100_000, "a"), "nested"),
        (repeated("1", "n", 1, "{{ n }}"), "nested"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "recursion"),
        (format!("{{{{ {}1 }}}}", "not ".repeat(100_000)), "too large"),
        (format!("{{% if a %}}{}{{% endif %}}a", "{% elif a %}".repeat(50_000)), "too large"),
    ] {
        with_template(&template).says(GREET, 2, &["chat template", words]);
    }
}

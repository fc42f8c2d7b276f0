use sconce_runtime::Result;
use serde_json::json;

use super::*;
use crate::testing::*;
use crate::tokenizer::TokenizerConfig;

fn conversations() -> Vec<Chat> {
    let chat = |json: &Value| Chat {
        messages: serde_json::from_value(json["messages"].clone()).unwrap(),
        tools: json["tools"].as_array().cloned().unwrap_or_default(),
        enable_thinking: json["enable_thinking"].as_bool(),
        add_generation_prompt: json["add_generation_prompt"] != false,
        ..Chat::new([])
    };
    json_fixture("text/chats.json")["conversations"].as_array().unwrap().iter().map(chat).collect()
}

fn assert_renders_as_transformers(template: &ChatTemplate, name: &str) {
    let rendered: Vec<String> = conversations().iter().map(|chat| template.render(chat).unwrap()).collect();
    assert_eq!(json!(rendered), json_fixture("text/chats.json")["rendered"][name], "{name}");
}

fn from_folder(config: Value, jinja: Option<&str>) -> Result<Option<ChatTemplate>> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    if let Some(jinja) = jinja {
        std::fs::write(folder.path().join("chat_template.jinja"), jinja).unwrap();
    }
    template_of(&folder)
}

fn template_of(model: impl AsRef<std::path::Path>) -> Result<Option<ChatTemplate>> {
    let source = source(model);
    ChatTemplate::from_source(&source, &TokenizerConfig::read(&source)?)
}

#[test]
fn a_folder_and_a_gguf_file_render_as_transformers() -> Result<()> {
    assert_renders_as_transformers(&template_of(fixture("qwen3/tied"))?.unwrap(), "tiny");
    assert_renders_as_transformers(&ChatTemplate::from_gguf(&tiny_gguf("bf16.gguf"))?.unwrap(), "tiny");
    Ok(())
}

#[test]
fn filters_and_whitespace_behave_as_in_python() -> Result<()> {
    for (snippet, expected) in json_fixture("text/chats.json")["snippets"].as_object().unwrap() {
        let template = from_folder(json!({"eos_token": {"content": "<|im_end|>"}, "chat_template": snippet}), None)?;
        assert_eq!(template.unwrap().render(&conversations()[4])?, *expected, "{snippet}");
    }
    Ok(())
}

#[test]
fn the_right_template_is_chosen() -> Result<()> {
    let [plain, with_tools] = [0, 4].map(|index| conversations().remove(index));
    assert_eq!(from_folder(json!({"chat_template": "old"}), Some("new"))?.unwrap().render(&plain)?, "new");
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]);
    let template = from_folder(json!({"chat_template": named}), None)?.unwrap();
    assert_eq!([template.render(&plain)?, template.render(&with_tools)?], ["plain", "tools"]);
    assert!(from_folder(json!({}), None)?.is_none());
    assert_refused(from_folder(json!({"chat_template": []}), None), "no default");
    Ok(())
}

#[test]
fn built_messages_equal_parsed_ones() {
    let call = json!({"type": "function", "function": {"name": "time", "arguments": {}}});
    let built = Message::assistant("").with_tool_call("time", json!({})).with_tool_call("time", json!({}));
    assert_eq!(built, json!({"role": "assistant", "content": "", "tool_calls": [call, call]}).try_into().unwrap());
}

#[test]
fn failures_give_the_templates_own_words() -> Result<()> {
    let template = ChatTemplate::new("{{ raise_exception('roles must alternate') if not tools }}")?;
    assert!(template.reads("tools") && !template.reads("enable_thinking"));
    assert_refused(template.render(&Chat::new([Message::user("hi")])), "roles must alternate");
    assert_refused(template.render(&Chat::new([])), "no messages");
    assert_refused(ChatTemplate::new("{% if %}"), "not valid");
    Ok(())
}

#[test]
fn a_variable_that_is_given_a_default_is_read() -> Result<()> {
    let template = ChatTemplate::new("{% set tools = tools or [] %}{# documents #}{{ 'style' ~ tools.kind }} colour")?;
    assert!(template.reads("tools"));
    assert!(!["documents", "style", "kind", "colour"].iter().any(|name| template.reads(name)));
    Ok(())
}

#[test]
fn dates_are_written_as_in_python() {
    let time = chrono::NaiveDate::from_ymd_opt(2024, 7, 6).unwrap().and_hms_micro_opt(15, 4, 5, 678).unwrap();
    for (format, expected) in json_fixture("text/prompts.json")["dates"].as_object().unwrap() {
        assert_eq!(jinja::strftime(time, format).unwrap(), *expected, "{format}");
    }
    assert!(jinja::strftime(time, "%Q").is_err());
}

#[test]
#[ignore = "needs the shared data"]
fn qwen3_templates_render_as_transformers() -> Result<()> {
    for name in ["qwen3_hybrid.jinja", "qwen3_hybrid_early.jinja", "qwen3_instruct_2507.jinja"] {
        let template = ChatTemplate::new(&std::fs::read_to_string(shared("templates").join(name)).unwrap())?;
        assert_renders_as_transformers(&template, name);
        assert_eq!((template.reads("tools"), template.reads("enable_thinking")), (true, name.contains("hybrid")));
    }
    Ok(())
}

#[test]
#[ignore = "needs the Hub"]
fn smollm2_renders_as_transformers() -> Result<()> {
    assert_renders_as_transformers(&template_of(SMOLLM2)?.unwrap(), SMOLLM2);
    Ok(())
}

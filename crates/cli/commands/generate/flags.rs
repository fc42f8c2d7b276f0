//! The flags that `generate`, `chat`, `serve` and `perplexity` share.

use std::path::PathBuf;

use sconce::generate::{
    Chat, DEFAULT_MODEL, FinishReason, LanguageModel, Message, ModelFiles, Output, Overrides, Settings,
};
use sconce::models::qwen3::Quantisation;
use sconce::runtime::RuntimeOptions;
use sconce::{Error, Result, Runtime};
use sconce_formats::text::{expand_home, read_text};
use serde_json::Value;

use crate::common::Common;
use crate::console::Console;

/// A language model on the command line.
#[derive(clap::Args)]
pub struct Model {
    /// A Hub id, a model folder, a GGUF file, or a GGUF on the Hub as owner/name:Q4_K_M
    #[arg(default_value = DEFAULT_MODEL)]
    model: String,
    /// Quantise the weights while loading: nf4 or int8
    #[arg(long, value_name = "TO")]
    quant: Option<Quantisation>,
    /// A PEFT LoRA adapter to apply: its folder or its Hub id
    #[arg(long, value_name = "DIR|ID")]
    adapter: Option<String>,
}

impl Model {
    pub fn open(&self, common: &Common, console: &Console) -> Result<ModelFiles> {
        let hub = common.hub(console);
        let mut files = ModelFiles::open(&self.model, &hub)?;
        if let Some(adapter) = &self.adapter {
            files = files.with_adapter(adapter, &hub).map_err(|error| error.within("--adapter"))?;
        }
        for notice in files.notices() {
            console.notice(notice);
        }
        Ok(files)
    }

    pub fn load(&self, files: &ModelFiles, common: &Common, console: &Console) -> Result<LanguageModel> {
        self.load_on(files, &common.runtime_options(console)?.open()?)
    }

    pub fn load_on(&self, files: &ModelFiles, runtime: &Runtime) -> Result<LanguageModel> {
        files.load(runtime, self.quant)
    }

    /// Reading a tokenizer takes about as long as opening and probing a GPU, so this does both at once.
    pub fn open_beside_runtime(&self, common: &Common, console: &Console) -> Result<(ModelFiles, Runtime)> {
        std::thread::scope(|scope| {
            let files = scope.spawn(|| self.open(common, console));
            let runtime = common.runtime_options(console).and_then(RuntimeOptions::open);
            Ok((files.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?, runtime?))
        })
    }

    pub fn name(&self) -> &str {
        &self.model
    }
}

/// What the chat template is told.
#[derive(clap::Args)]
pub struct Framing {
    /// A system prompt, for conversations that have none
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// A JSON list of the tools that the model may call
    #[arg(long, value_name = "FILE.json")]
    tools: Option<PathBuf>,
    /// Whether a hybrid model reasons before it answers [default: the template's choice]
    #[arg(long, value_name = "on|off", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    thinking: Option<bool>,
    /// Read special tokens that a message spells, such as <|im_end|>, as tokens and not as text
    #[arg(long)]
    special_tokens: bool,
}

impl Framing {
    pub fn tools_file(&self) -> Option<PathBuf> {
        self.tools.as_deref().map(expand_home)
    }

    /// A conversation that has only what the flags say.
    pub fn opening(&self, files: &ModelFiles, console: &Console) -> Result<Chat> {
        let mut chat = Chat::new(self.system.iter().map(Message::system));
        if let Some(path) = self.tools_file() {
            let tools: Vec<serde_json::Map<_, _>> = serde_json::from_str(&read_text(&path)?)
                .map_err(|cause| Error::reading(&path, cause).advise("Give a list of JSON schemas"))?;
            chat.tools = tools.into_iter().map(Value::Object).collect();
        }
        chat.enable_thinking = self.thinking;
        chat.special_tokens = self.special_tokens;
        note_idle_thinking(&chat, "--thinking", files, console);
        Ok(chat)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (the defaults are the model's own)")]
pub struct Sampling {
    /// The most tokens in a reply [default: 2048]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Divides the logits. 0 is greedy
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Keep this many of the likeliest tokens. 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the fewest likeliest tokens whose probabilities reach this sum
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drop tokens less likely than this share of the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Weaken the tokens of the prompt and the reply by this factor
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Subtract this from the logit of each token in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Subtract this once for each time that a token is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// End the reply before this text. Repeatable
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
}

impl Sampling {
    pub fn settings(&self, files: &ModelFiles, common: &Common, console: &Console) -> Result<Settings> {
        let mut flags = Overrides::default();
        flags.max_tokens = self.max_tokens;
        flags.temperature = self.temperature;
        flags.top_k = self.top_k;
        flags.top_p = self.top_p;
        flags.min_p = self.min_p;
        flags.repetition_penalty = self.repetition_penalty;
        flags.presence_penalty = self.presence_penalty;
        flags.frequency_penalty = self.frequency_penalty;
        flags.stop_strings.clone_from(&self.stop);
        flags.seed = common.seed;
        let settings = flags.apply(&files.settings());
        files.check(&[], &settings)?;
        note_idle_filters(&flags, &settings, console);
        Ok(settings)
    }

    pub fn limits_length(&self) -> bool {
        self.max_tokens.is_some()
    }

    /// Says that a reply is unfinished, unless it has the length that the user asked for.
    pub fn note_if_cut(&self, output: &Output, own: &Overrides, console: &Console) {
        let asked_for = own.max_tokens.or(self.max_tokens);
        if output.finish_reason == Some(FinishReason::Length) && asked_for != Some(output.tokens.len()) {
            console.notice("a reply was cut short by the model's context or by the default of --max-tokens");
        }
    }
}

/// Says so if `given` has a filter, and the `settings` that came of it leave it nothing to do.
pub fn note_idle_filters(given: &Overrides, settings: &Settings, console: &Console) {
    let filters =
        [("top_k", given.top_k.is_some()), ("top_p", given.top_p.is_some()), ("min_p", given.min_p.is_some())];
    for (name, is_given) in filters {
        if is_given && settings.sampling.temperature == 0.0 {
            console.notice(&format!("the temperature is 0, so {name} changes nothing"));
        }
    }
}

/// Says so if `chat` turns thinking on or off, and the model's template cannot.
pub fn note_idle_thinking(chat: &Chat, given_as: &str, files: &ModelFiles, console: &Console) {
    if chat.enable_thinking.is_some() && !files.template().is_some_and(|template| template.reads("enable_thinking")) {
        console
            .notice(&format!("this model's chat template has no switch for thinking, so {given_as} changes nothing"));
    }
}

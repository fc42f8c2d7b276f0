use std::path::PathBuf;

use sconce::generate::{Chat, DEFAULT_MODEL, LanguageModel, Message, ModelFiles, Prompt, Settings, read_prompts};
use sconce::models::qwen3::Quantisation;
use sconce::models::source::{expand_home, read_text};
use sconce::{Error, Result};
use serde_json::{Value, json};

use crate::common::Common;
use crate::console::{Console, with_runtime};

/// A language model on the command line.
#[derive(clap::Args)]
pub struct Model {
    /// A Hub id, a model folder or a GGUF file
    #[arg(default_value = DEFAULT_MODEL)]
    model: String,
    /// Quantise the weights while loading: nf4 or int8
    #[arg(long, value_name = "TO")]
    quant: Option<Quantisation>,
}

impl Model {
    pub fn open(&self, common: &Common, console: &Console) -> Result<ModelFiles> {
        ModelFiles::open(&self.model, &common.hub(console))
    }

    pub fn load(&self, files: &ModelFiles, common: &Common, console: &Console) -> Result<LanguageModel> {
        files.load(&common.runtime_options(console)?.open()?, self.quant)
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
}

impl Framing {
    /// A conversation that has only what the flags say.
    pub fn opening(&self, files: &ModelFiles, console: &Console) -> Result<Chat> {
        let mut chat = Chat::new(self.system.iter().map(Message::system));
        if let Some(path) = self.tools.as_deref().map(expand_home) {
            let tools: Vec<serde_json::Map<_, _>> = serde_json::from_str(&read_text(&path)?)
                .map_err(|cause| Error::reading(&path, cause).advise("Give a list of JSON schemas"))?;
            chat.tools = tools.into_iter().map(Value::Object).collect();
        }
        if self.thinking.is_some() && !files.template().is_some_and(|template| template.reads("enable_thinking")) {
            console.notice("this model's chat template has no switch for thinking, so --thinking changes nothing");
        }
        chat.enable_thinking = self.thinking;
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
    pub fn settings(&self, files: &ModelFiles, common: &Common) -> Result<Settings> {
        let mut settings = files.settings();
        let sampling = &mut settings.sampling;
        for (setting, flag) in [
            (&mut sampling.temperature, self.temperature),
            (&mut sampling.top_p, self.top_p),
            (&mut sampling.min_p, self.min_p),
            (&mut sampling.repetition_penalty, self.repetition_penalty),
            (&mut sampling.presence_penalty, self.presence_penalty),
            (&mut sampling.frequency_penalty, self.frequency_penalty),
        ] {
            *setting = flag.unwrap_or(*setting);
        }
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        settings.max_tokens = self.max_tokens.unwrap_or(settings.max_tokens);
        settings.stop_strings.extend(self.stop.clone());
        settings.seed = common.seed.unwrap_or_default();
        settings.validate().map(|()| settings)
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sconce generate --prompt 'Why is the sky blue?'
  sconce generate Qwen/Qwen3-8B --quant nf4 --prompts questions.jsonl --temperature 0 --json")]
pub struct Args {
    #[command(flatten)]
    model: Model,
    /// What to answer or continue
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required_unless_present = "prompts")]
    prompt: Option<String>,
    /// A file with one {"prompt": ...} or {"messages": [...]} on each line
    #[arg(long, value_name = "FILE.jsonl", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "tools", "thinking"])]
    raw: bool,
    /// The most prompts in progress at once [default: 32]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    #[command(flatten)]
    framing: Framing,
    #[command(flatten)]
    sampling: Sampling,
}

impl Args {
    fn encode(&self, files: &ModelFiles, console: &Console) -> Result<Vec<Vec<u32>>> {
        let opening = self.framing.opening(files, console)?;
        let encode = |prompt: Prompt| {
            let mut chat = match prompt {
                Prompt::Text(text) if self.raw => return files.encode_raw(&text),
                Prompt::Text(text) => Chat::new([Message::user(text)]),
                Prompt::Chat(chat) if !self.raw => chat,
                _ => return Err(Error::input(r#""messages" need the chat template"#).advise("Leave out --raw")),
            };
            if chat.messages.iter().all(|message| message.role() != "system") {
                chat.messages.splice(..0, opening.messages.clone());
            }
            if chat.tools.is_empty() {
                chat.tools.clone_from(&opening.tools);
            }
            chat.enable_thinking = chat.enable_thinking.or(opening.enable_thinking);
            files.encode(chat)
        };
        let Some(path) = self.prompts.as_deref().map(expand_home) else {
            return Ok(vec![encode(Prompt::Text(self.prompt.clone().unwrap_or_default()))?]);
        };
        let line = |(number, prompt)| {
            encode(prompt).map_err(|error| error.within(format!("{}, line {number}", path.display())))
        };
        read_prompts(&path)?.into_iter().map(line).collect()
    }
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let files = args.model.open(common, console)?;
    let (prompts, mut settings) = (args.encode(&files, console)?, args.sampling.settings(&files, common)?);
    settings.batch = args.batch.unwrap_or(settings.batch);
    settings.validate()?;
    let (model, count) = (args.model.load(&files, common, console)?, prompts.len());
    let mut generation = model.generate(prompts, &settings)?;

    // The earliest unfinished reply streams, and the later ones wait for it.
    let (mut current, mut shown) = (0, 0);
    let bar = common.json.then(|| console.bar(count as u64, "[{bar:30}] {pos}/{len} replies"));
    while let Some(token) = generation.next().transpose()? {
        if let Some(bar) = &bar {
            bar.inc(token.finish_reason.is_some().into());
            continue;
        }
        while let Some(output) = generation.outputs().get(current) {
            console.write(&output.text[std::mem::replace(&mut shown, output.text.len())..]);
            if output.finish_reason.is_none() {
                break;
            }
            (current, shown) = (current + 1, 0);
            console.write(if current < count { "\n\n" } else { "\n" });
        }
    }
    if common.json {
        console.result(with_runtime(json!({ "outputs": generation.outputs() }), model.network().runtime()), "");
    }
    Ok(0)
}

//! A chat that keeps its history and its cache.
//!
//! Each turn renders the whole history again, because a template may rewrite earlier turns: Qwen3's drops their
//! reasoning. The cache is kept up to the page of the first token that differs.

use sconce_runtime::{ErrorKind, Result, Rng};

use crate::engine::Memory;
use crate::generation::Job;
use crate::{Chat, Generation, LanguageModel, Message, Output, Overrides, Settings, Token};

/// A conversation with a model. Made by [`LanguageModel::conversation`].
///
/// ```
/// use sconce_generate::{Chat, Message, ModelFiles};
/// # let files = ModelFiles::open("../../tests/fixtures/qwen3/tied", &sconce_models::source::Hub::from_env())?;
/// # let model = files.load(&sconce_runtime::Runtime::options().open()?, None)?;
/// # let mut settings = files.settings();
/// # settings.max_tokens = 8;
///
/// let mut conversation = model.conversation(Chat::new([Message::system("Be brief.")]));
/// for question in ["What is a sconce?", "Where does it go?"] {
///     conversation.reply(Message::user(question), &settings, |token| print!("{}", token.text))?;
/// }
/// assert_eq!(conversation.chat().messages.len(), 5);
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
pub struct Conversation<'a> {
    model: &'a LanguageModel,
    chat: Chat,
    memory: Option<Memory>,
}

impl LanguageModel {
    /// Continues `chat`, which may be empty or hold only a system prompt.
    pub fn conversation(&self, chat: Chat) -> Conversation<'_> {
        Conversation { model: self, chat, memory: None }
    }
}

impl Conversation<'_> {
    /// The history.
    pub fn chat(&self) -> &Chat {
        &self.chat
    }

    /// Adds `message` and the model's reply to the history, calling `on_token` as the reply is made.
    ///
    /// A cancelled reply is kept as far as it got. After any other error the history is as it was.
    pub fn reply(&mut self, message: Message, settings: &Settings, on_token: impl FnMut(&Token)) -> Result<Output> {
        self.resume_reply(message, &[], settings, on_token)
    }

    /// Forgets the oldest turns if `message` would leave its reply less than a quarter of the context, or than
    /// `max_tokens` if that is less. Returns how many went. A system prompt stays, and so does everything if `message`
    /// is refused by itself.
    pub fn make_room(&mut self, message: &Message, settings: &Settings) -> Result<usize> {
        let files = self.model.files();
        let context = files.config().max_position_embeddings.min(settings.max_length.unwrap_or(usize::MAX));
        let room = context - settings.max_tokens.min(context / 4);
        let messages = &self.chat.messages;
        let mut starts: Vec<usize> = (0..messages.len()).filter(|index| messages[*index].role() == "user").collect();
        starts.push(messages.len());
        let length_from = |start: usize| {
            let kept = messages[..starts[0]].iter().chain(&messages[start..]).chain([message]);
            files.encode(Chat { messages: kept.cloned().collect(), ..self.chat.clone() }).map(|tokens| tokens.len())
        };
        if length_from(starts[0]).is_ok_and(|length| length <= room) {
            return Ok(0);
        }
        // Down to half, or every later turn would begin differently and be computed from its start.
        let goal = (room / 2).max(length_from(messages.len())?);
        let dropped = starts.partition_point(|start| !length_from(*start).is_ok_and(|length| length <= goal));
        self.chat.messages.drain(starts[0]..starts[dropped]);
        Ok(dropped)
    }

    /// [`Self::reply`] after the ids and log-probabilities that an `earlier` process gave for it.
    #[doc(hidden)]
    pub fn resume_reply(
        &mut self,
        message: Message,
        earlier: &[(u32, f32)],
        settings: &Settings,
        mut on_token: impl FnMut(&Token),
    ) -> Result<Output> {
        let mut chat = self.chat.clone();
        chat.messages.push(message);
        let prompt = self.model.files().encode(chat.clone())?;
        let seed = Rng::new(settings.seed).fork(chat.messages.len() as u64).bits();
        let mut generation = Generation::new(
            self.model.network(),
            Some(self.model.files().tokenizer()),
            vec![Job::new(0, prompt, &Overrides { seed: Some(seed), ..Overrides::default() }, settings)],
            settings,
            self.memory.take(),
        )?;
        for (id, logprob) in earlier {
            generation.restore(0, *id, *logprob)?;
        }
        let outcome = generation.try_for_each(|token| token.map(|token| on_token(&token)));
        let output = generation.outputs()[0].clone();
        self.memory = Some(generation.into_memory());
        outcome.or_else(|error| if error.kind() == ErrorKind::Cancelled { Ok(()) } else { Err(error) })?;

        chat.messages.push(Message::assistant(&output.text));
        self.chat = chat;
        Ok(output)
    }
}

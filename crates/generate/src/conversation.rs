//! A chat that keeps its history and its cache.
//!
//! Each turn renders the whole history again, because a template may rewrite earlier turns: Qwen3's drops their
//! reasoning. The cache is kept up to the first token that differs.

use sconce_models::qwen3::Cache;
use sconce_runtime::{ErrorKind, Result, Rng};

use crate::{Chat, LanguageModel, Message, Output, Settings, Token};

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
    cache: Cache,
}

impl LanguageModel {
    /// Continues `chat`, which may be empty or hold only a system prompt.
    pub fn conversation(&self, chat: Chat) -> Conversation<'_> {
        Conversation { model: self, chat, cache: Cache::default() }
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
        let mut generation = self.model.generate(vec![prompt], &Settings { seed, ..settings.clone() })?;
        for (id, logprob) in earlier {
            generation.restore(0, *id, *logprob)?;
        }
        generation.spare = std::mem::take(&mut self.cache);
        let outcome = generation.try_for_each(|token| token.map(|token| on_token(&token)));
        self.cache = std::mem::take(&mut generation.spare);
        outcome.or_else(|error| if error.kind() == ErrorKind::Cancelled { Ok(()) } else { Err(error) })?;

        let output = generation.outputs()[0].clone();
        chat.messages.push(Message::assistant(&output.text));
        self.chat = chat;
        Ok(output)
    }
}

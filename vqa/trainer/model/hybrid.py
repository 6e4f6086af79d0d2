"""The paper's whole model (its Fig. 4)."""

from torch import nn

from vqa.trainer.config import Config
from vqa.trainer.loader.batch import Batch, Sizes
from vqa.trainer.model.answer import Classifier, HiddenLayers, norm
from vqa.trainer.model.decoder import Decoder
from vqa.trainer.model.fusion import QuestionOnly, fusion
from vqa.trainer.model.mixing import Mixing
from vqa.trainer.model.output import Output
from vqa.trainer.model.question import QuestionEncoder


class Hybrid(nn.Module):
    static = True

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__()
        asked, width = sizes.sentence or config.gru_width, config.fusion_width
        self.question = None if sizes.sentence else QuestionEncoder(config, sizes.words)
        self.question_norm, self.question_dropout = norm(asked, config), nn.Dropout(config.question_dropout)
        self.mixing = None if config.question_only else Mixing(sizes, asked, config)
        self.fusion: nn.Module = QuestionOnly(asked, width)
        if self.mixing:
            self.image_norm = norm(self.mixing.width, config)
            self.image_dropout = nn.Dropout(config.image_dropout or 0)
            self.fusion = fusion(self.mixing.width, asked, config)
        self.hidden = HiddenLayers(config)
        self.head: nn.Module
        if config.answer == "decoder":
            self.head = Decoder(width, config.decoder_width, sizes.vocabulary.answers)
            self.static = False  # its steps depend on the answers
        else:
            self.head = Classifier(width, sizes.answers)
        for layer in self.modules() if config.init == "he" else ():  # Eq. 1
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, batch: Batch) -> Output:
        question = self.question(batch.tokens, batch.mask) if self.question else batch.sentences
        question = self.question_dropout(self.question_norm(question))
        seen = attention = None
        if self.mixing:
            seen, attention = self.mixing(batch, question)
            seen, attention = self.image_dropout(self.image_norm(seen)), self.mixing.shown(attention)
        return self.head(self.hidden(self.fusion(seen, question)), batch)._replace(attention=attention)

"""Embeds the answers of a survey (Fair, 1978, from statsmodels: pip install statsmodels) to tell who had an affair."""

import numpy as np
from statsmodels.datasets import fair

import fastbp as fb

survey = fair.load_pandas().data
categories = survey[["rate_marriage", "religious", "educ", "occupation", "occupation_husb"]].astype("category")
numbers = survey[["age", "yrs_married", "children"]]
x = {"ids": categories.apply(lambda column: column.cat.codes), "numbers": (numbers - numbers.mean()) / numbers.std()}


def model(ids, numbers):
    embedded = [
        fb.Embedding(count, 3, name=name)(ids[:, i]) for i, (name, count) in enumerate(categories.nunique().items())
    ]
    h = np.concatenate([*embedded, numbers], axis=-1)
    return fb.Sequential([fb.Dense(32, init="he"), fb.ReLU(), fb.Dropout(0.3), fb.Dense(1)])(h)


net = fb.Network(model, {name: table.shape[1] for name, table in x.items()}, seed=0)
trainer = fb.Trainer(net, fb.BinaryCrossEntropy(), fb.AdamW(3e-3))
stopping = fb.EarlyStopping(10, monitor="val_auc")
history = trainer.fit(
    x, survey.affairs > 0, 100, validation=0.25, metrics=["auc"], early_stopping=stopping, progress=False
)
print(f"best of {len(history['loss'])} epochs: validation AUC {max(history['val_auc']):.3f}")

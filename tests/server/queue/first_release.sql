BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE charges (
	run_id VARCHAR(32) NOT NULL,
	turn INTEGER NOT NULL,
	reserved BIGINT NOT NULL,
	charged BIGINT NOT NULL,
	time DOUBLE NOT NULL,
	PRIMARY KEY (run_id, turn),
	CONSTRAINT within_reservation CHECK (charged >= 0 AND charged <= reserved),
	FOREIGN KEY(run_id) REFERENCES runs (id)
);
INSERT INTO "charges" VALUES('r-b671bf91110c3acb',1,600000,12500,1.7982091290913677215e+09);
CREATE TABLE runs (
	id VARCHAR(32) NOT NULL,
	user_id INTEGER NOT NULL,
	name TEXT NOT NULL,
	job TEXT NOT NULL,
	ranks INTEGER NOT NULL,
	state VARCHAR(16) NOT NULL,
	message TEXT NOT NULL,
	cancelled BOOLEAN NOT NULL,
	slots JSON NOT NULL,
	turn INTEGER NOT NULL,
	old_entries INTEGER NOT NULL,
	reserved BIGINT NOT NULL,
	charged BIGINT NOT NULL,
	submitted DOUBLE NOT NULL,
	PRIMARY KEY (id),
	FOREIGN KEY(user_id) REFERENCES users (id)
);
INSERT INTO "runs" VALUES('r-b671bf91110c3acb',1,'run','{"model": {"architecture": {"model_type": "qwen3", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 4096}}, "data": {"train": [{"path": "upload://data.train.0.path/train.jsonl"}], "validation": 0.1, "seq_len": 64}, "train": {"duration": "4steps", "batch_size": 4, "precision": "fp32"}, "evals": {"val": {"type": "loss"}}, "exports": {"model": {}}, "budget": {"time": "10min"}, "name": "run", "compute": {"ranks": 1}, "trackers": {}}',1,'completed','',0,'[]',1,0,0,12500,1.79820912907424879066e+09);
INSERT INTO "runs" VALUES('r-add053433a692f9e',1,'run','{"seed": 1, "model": {"architecture": {"model_type": "qwen3", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 4096}}, "data": {"train": [{"path": "upload://data.train.0.path/train.jsonl"}], "validation": 0.1, "seq_len": 64}, "train": {"duration": "4steps", "batch_size": 4, "precision": "fp32"}, "evals": {"val": {"type": "loss"}}, "exports": {"model": {}}, "budget": {"time": "10min"}, "name": "run", "compute": {"ranks": 1}, "trackers": {}}',1,'queued','',0,'[]',1,0,600000,0,1.79820912915607261659e+09);
CREATE TABLE users (
	id INTEGER NOT NULL,
	name VARCHAR(64) NOT NULL,
	key_hash VARCHAR(64),
	trusted BOOLEAN NOT NULL,
	admin BOOLEAN NOT NULL,
	budget BIGINT NOT NULL,
	reserved BIGINT NOT NULL,
	charged BIGINT NOT NULL,
	last_start DOUBLE NOT NULL,
	PRIMARY KEY (id),
	UNIQUE (name),
	UNIQUE (key_hash)
);
INSERT INTO "users" VALUES(1,'ada','f54786269e3471fdb7a249e9a688091dbca97df540f7d2ea2350959374a62a08',0,0,7200000,600000,12500,0.0);
CREATE INDEX runs_by_state ON runs (state);
CREATE INDEX runs_by_user ON runs (user_id, submitted);
COMMIT;

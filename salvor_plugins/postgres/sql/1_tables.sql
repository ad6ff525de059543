CREATE TABLE salvor.format (version integer NOT NULL, identity text NOT NULL);
INSERT INTO salvor.format VALUES (0, left(md5(random()::text || clock_timestamp()::text), 16));

CREATE TABLE salvor.runs (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    owner bigint,  -- Always a row of `drivers`, or null.
    ticket bigint,  -- Names the request that acquired the run, whose reply may get lost.
    due_at bigint,
    epoch integer NOT NULL DEFAULT 1,
    next_seq integer NOT NULL,
    unread integer NOT NULL DEFAULT 0,
    waiting boolean NOT NULL,
    id text COLLATE "C" NOT NULL UNIQUE,
    phase text COLLATE "C" NOT NULL,
    labels text,  -- Its rows of `labels`, a line each. Text, because jsonb cannot hold U+0000.
    queue text,  -- Where its hints go, unless that is the default queue.
    summary bytea NOT NULL
) WITH (fillfactor = 80);

-- A commit in mid-run changes no indexed column, so it writes to none of these.
CREATE INDEX runs_by_phase ON salvor.runs (phase, key);
CREATE INDEX runs_owned ON salvor.runs (owner) WHERE owner IS NOT NULL;
CREATE INDEX runs_ready ON salvor.runs (key) WHERE owner IS NULL AND due_at <= 0;
CREATE INDEX runs_timed ON salvor.runs (due_at) WHERE owner IS NULL AND due_at > 0;
CREATE INDEX runs_waiting ON salvor.runs (key) WHERE waiting;
CREATE INDEX runs_with_mail ON salvor.runs (key) WHERE unread > 0;

CREATE TABLE salvor.labels (
    run bigint,
    label text COLLATE "C",  -- The JSON array of its name and value.
    PRIMARY KEY (label, run)
);

CREATE TABLE salvor.records (run bigint, seq integer, body bytea NOT NULL, PRIMARY KEY (run, seq));
ALTER TABLE salvor.records ALTER body SET STORAGE EXTERNAL;  -- They come compressed.

CREATE TABLE salvor.mail (run bigint, place integer, body bytea NOT NULL, PRIMARY KEY (run, place));
CREATE TABLE salvor.claims (key bytea PRIMARY KEY, value bytea NOT NULL);
CREATE TABLE salvor.documents (key bytea PRIMARY KEY, body bytea NOT NULL);

-- Requests that took effect and must not do so again if they are repeated.
CREATE TABLE salvor.receipts (ticket bigint PRIMARY KEY, at timestamptz NOT NULL DEFAULT now());
CREATE INDEX receipts_by_age ON salvor.receipts (at);

-- Every driver that is not known to have stopped.
CREATE TABLE salvor.drivers (
    id bigint PRIMARY KEY,
    name text NOT NULL,  -- Its host and process, for people.
    generation integer NOT NULL DEFAULT 0,
    lease interval NOT NULL,
    presume_dead_after interval,
    renewed_at timestamptz NOT NULL DEFAULT now(),
    in_touch_since timestamptz NOT NULL DEFAULT '-infinity',  -- The end of its last long silence.
    session_life timestamptz,  -- `up_since()` when it last had a session that shows it exists.
    session_missed_at timestamptz
);

-- Drivers that a run was taken from, and that have not yet said that they have let go of it.
CREATE TABLE salvor.lingerers (
    run bigint,
    driver bigint,
    epoch integer,
    PRIMARY KEY (run, driver, epoch)
);

-- Being unlogged, this is emptied by crash recovery and by the promotion of a standby.
CREATE UNLOGGED TABLE salvor.uptime (single boolean PRIMARY KEY, since timestamptz NOT NULL);


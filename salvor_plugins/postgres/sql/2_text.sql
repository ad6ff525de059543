
-- The text of replies that are still being written. Being unlogged, it costs no sync, is emptied by
-- crash recovery, and cannot be read on a standby.
CREATE UNLOGGED TABLE salvor.text (
    run text COLLATE "C",
    seq integer,
    start bigint,  -- How many of the call's bytes come before these.
    body bytea NOT NULL,
    PRIMARY KEY (run, seq, start)
);

-- The table is nearly empty but full of dead rows, so the planner is told to keep to its index.
CREATE FUNCTION salvor.read_text(runs text[], seqs integer[], starts bigint[])
RETURNS SETOF salvor.text LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF NOT pg_is_in_recovery() THEN
        RETURN QUERY SELECT found.* FROM unnest(runs, seqs, starts) AS wanted (run, seq, start),
        LATERAL (
            SELECT * FROM salvor.text AS t
            WHERE t.run = wanted.run AND t.seq = wanted.seq AND t.start >= wanted.start
            ORDER BY t.start
        ) AS found;
    END IF;
END $$;

CREATE FUNCTION salvor.text_keys(runs text[]) RETURNS TABLE (run text, seq integer)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    IF pg_is_in_recovery() THEN
        RETURN;
    ELSIF runs IS NULL THEN
        RETURN QUERY SELECT DISTINCT t.run, t.seq FROM salvor.text AS t;
    ELSE
        RETURN QUERY SELECT DISTINCT t.run, t.seq FROM salvor.text AS t WHERE t.run = ANY (runs);
    END IF;
END $$;

CREATE FUNCTION salvor.drop_text(runs text[], seqs integer[])
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    FOR i IN 1 .. cardinality(runs) LOOP
        DELETE FROM salvor.text WHERE run = runs[i] AND seq = seqs[i];
    END LOOP;
END $$;

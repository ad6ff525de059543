-- Plans are cached, and one made while a table was tiny must still suit it when it is huge. So
-- scans are ruled out, and `owner + 0` keeps a lookup by id off the index of owners.

-- Tell the workers, if any has set up dispatch, when a run wants a driver. It never fails a write.
CREATE FUNCTION salvor.hint(queue_ text, due bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF to_regnamespace('salvor_jobs') IS NOT NULL THEN
        BEGIN
            PERFORM salvor_jobs.wake(queue_, due);
        EXCEPTION WHEN OTHERS THEN
            RAISE LOG 'salvor dropped a hint: %', SQLERRM;
        END;
    END IF;
END $$;

-- `[start, length]` of `bytes`, or null for JSON's null.
CREATE FUNCTION salvor.slice(bytes bytea, span jsonb) RETURNS bytea LANGUAGE sql IMMUTABLE AS $$
    SELECT substr(bytes, (span ->> 0)::integer, (span ->> 1)::integer)
$$;

-- A group of commits, laid out by commits.py. Returns for each: 0 if it was applied, -1 if the
-- run exists, -2 if it is fenced, -3 if mail waits, or the number of the claim that was taken.
CREATE FUNCTION salvor.append(
    me bigint, generation integer, commits jsonb, bytes bytea, claim_locks integer[]
) RETURNS integer[] LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    verdicts integer[] := '{}';
    hints jsonb[] := '{}';
    c jsonb;
    change jsonb;
    id_ text;
    epoch_ integer;
    seq_ integer;
    mail_ integer;
    owner_ bigint;
    taken integer;
    key_ bigint;
    due bigint;
    queue_ text;
    unread_ integer;
BEGIN
    PERFORM salvor.enter(me, generation);
    IF claim_locks IS NOT NULL THEN
        PERFORM pg_advisory_xact_lock(1935764598, n) FROM unnest(claim_locks) AS n;
    END IF;
    FOR i IN 0 .. jsonb_array_length(commits) - 1 LOOP
        c := commits -> i;
        id_ := c ->> 'id';
        epoch_ := c ->> 'epoch';
        seq_ := c ->> 'seq';
        mail_ := coalesce((c ->> 'mail')::integer, 0);
        owner_ := CASE WHEN c ? 'release' THEN NULL ELSE me END;
        taken := NULL;
        key_ := NULL;

        FOR n IN 1 .. coalesce(jsonb_array_length(c -> 'claims'), 0) LOOP
            change := c -> 'claims' -> (n - 1);
            CONTINUE WHEN NOT change ?| '{expected, contradicted}';
            IF change ? 'contradicted' OR salvor.slice(bytes, change -> 'expected') IS DISTINCT FROM
                (SELECT value FROM salvor.claims WHERE key = salvor.slice(bytes, change -> 'key'))
            THEN
                taken := n;
                EXIT;
            END IF;
        END LOOP;

        IF taken IS NOT NULL THEN
            NULL;
        ELSIF epoch_ = 0 THEN
            INSERT INTO salvor.runs
                (id, owner, next_seq, phase, due_at, waiting, labels, queue, summary)
            SELECT id_, owner_, (c ->> 'next')::integer, c ->> 'phase', (c ->> 'due')::bigint,
                (c ->> 'waiting')::boolean, c ->> 'labels', c ->> 'queue',
                salvor.slice(bytes, c -> 'summary')
            WHERE mail_ = 0
            ON CONFLICT (id) DO NOTHING RETURNING key, due_at, queue INTO key_, due, queue_;
        ELSE
            UPDATE salvor.runs SET
                next_seq = (c ->> 'next')::integer,
                summary = salvor.slice(bytes, c -> 'summary'),
                owner = owner_,
                unread = 0,
                phase = coalesce(c ->> 'phase', phase),
                due_at = CASE WHEN c ? 'phase' THEN (c ->> 'due')::bigint ELSE due_at END,
                waiting = coalesce((c ->> 'waiting')::boolean, waiting)
            WHERE id = id_ AND owner + 0 = me AND epoch = epoch_ AND next_seq = seq_
                AND unread = mail_
            RETURNING key, due_at, queue INTO key_, due, queue_;
        END IF;

        IF key_ IS NULL THEN
            SELECT unread INTO unread_ FROM salvor.runs WHERE id = id_
                AND (epoch_ = 0 OR owner + 0 = me AND epoch = epoch_ AND next_seq = seq_);
            verdicts := verdicts || CASE
                WHEN epoch_ = 0 AND (FOUND OR mail_ = 0 AND taken IS NULL) THEN -1
                WHEN epoch_ > 0 AND NOT FOUND THEN -2
                WHEN taken IS NULL OR coalesce(unread_, 0) <> mail_ THEN -3
                ELSE taken
            END;
            CONTINUE;
        END IF;

        verdicts := verdicts || 0;
        IF c ? 'record' THEN
            INSERT INTO salvor.records VALUES (key_, seq_, salvor.slice(bytes, c -> 'record'));
        END IF;
        IF c ? 'labels' THEN
            INSERT INTO salvor.labels SELECT key_, unnest(string_to_array(c ->> 'labels', E'\n'));
        END IF;
        IF mail_ > 0 THEN
            DELETE FROM salvor.mail WHERE run = key_;
        END IF;
        FOR n IN 0 .. coalesce(jsonb_array_length(c -> 'claims'), 0) - 1 LOOP
            change := c -> 'claims' -> n;
            IF change -> 'value' = 'null' THEN
                DELETE FROM salvor.claims WHERE key = salvor.slice(bytes, change -> 'key');
            ELSE
                INSERT INTO salvor.claims VALUES
                    (salvor.slice(bytes, change -> 'key'), salvor.slice(bytes, change -> 'value'))
                ON CONFLICT (key) DO UPDATE SET value = excluded.value;
            END IF;
        END LOOP;
        IF owner_ IS NULL AND due IS NOT NULL THEN
            hints := hints || jsonb_build_array(queue_, due);
        END IF;
    END LOOP;
    IF hints <> '{}' THEN
        PERFORM salvor.hint(hint ->> 0, (hint ->> 1)::bigint)
        FROM (SELECT DISTINCT unnest(hints)) AS each (hint);
    END IF;
    RETURN verdicts;
END $$;

-- The commonest commit: one run adds a record and changes nothing else. False leaves it to `append`.
-- It needs no generation. Its retry is the same commit, and whatever refuses that (mail, a new
-- owner, another record in its place) also refuses a first attempt that arrives late.
CREATE FUNCTION salvor.append_step(
    me bigint, epoch_ integer, seq_ integer, next_ integer, id_ text, summary_ bytea, record bytea
) RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM salvor.insist_on_sync();
    END IF;
    WITH run AS (
        UPDATE salvor.runs SET next_seq = next_, summary = summary_
        WHERE id = id_ AND owner + 0 = me AND epoch = epoch_ AND next_seq = seq_ AND unread = 0
        RETURNING key
    ) INSERT INTO salvor.records SELECT key, seq_, record FROM run;
    RETURN FOUND;
END $$;

CREATE FUNCTION salvor.acquire(me bigint, generation integer, id_ text, ticket_ bigint)
RETURNS SETOF salvor.runs LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    run salvor.runs;
BEGIN
    PERFORM salvor.enter(me, generation);
    -- Workers race for the same runs, and one that loses takes no lock and so syncs nothing.
    SELECT * INTO run FROM salvor.runs WHERE id = id_ AND (
        owner + 0 IS NULL OR ticket = ticket_ AND owner + 0 = me
        OR owner + 0 = ANY ((SELECT salvor.lapsed(me))::bigint[])
    ) FOR UPDATE;
    IF NOT FOUND THEN
        RETURN;
    ELSIF run.owner = me THEN
        RETURN NEXT run;
        RETURN;
    ELSIF run.owner IS NOT NULL THEN
        INSERT INTO salvor.lingerers VALUES (run.key, run.owner, run.epoch);
    END IF;
    RETURN QUERY UPDATE salvor.runs SET owner = me, epoch = epoch + 1, ticket = ticket_
        WHERE key = run.key RETURNING *;
END $$;

-- For a run that was taken from this driver, this is its word that it has stopped.
CREATE FUNCTION salvor.release(me bigint, generation integer, id_ text, epoch_ integer)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    due bigint;
    queue_ text;
BEGIN
    PERFORM salvor.enter(me, generation);
    UPDATE salvor.runs SET owner = NULL WHERE id = id_ AND owner + 0 = me AND epoch = epoch_
    RETURNING due_at, queue INTO due, queue_;
    IF due IS NOT NULL THEN
        PERFORM salvor.hint(queue_, due);
    END IF;
    DELETE FROM salvor.lingerers
    WHERE run = (SELECT key FROM salvor.runs WHERE id = id_) AND driver = me AND epoch = epoch_;
END $$;

CREATE FUNCTION salvor.post(id_ text, message bytea, ticket_ bigint)
RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    run salvor.runs;
BEGIN
    PERFORM salvor.insist_on_sync();
    SELECT * INTO run FROM salvor.runs WHERE id = id_ FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO salvor.receipts VALUES (ticket_) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        INSERT INTO salvor.mail VALUES (run.key, run.unread, message);
        UPDATE salvor.runs SET unread = unread + 1, due_at = 0 WHERE key = run.key;
        IF run.owner IS NULL THEN
            PERFORM salvor.hint(run.queue, 0);
        END IF;
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION salvor.delete(
    me bigint, generation integer, id_ text, epoch_ integer, ticket_ bigint
) RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    key_ bigint;
    pairs text[];
BEGIN
    PERFORM salvor.enter(me, generation);
    DELETE FROM salvor.runs WHERE id = id_ AND owner + 0 = me AND epoch = epoch_
    RETURNING key, string_to_array(labels, E'\n') INTO key_, pairs;
    IF NOT FOUND THEN
        RETURN EXISTS (SELECT FROM salvor.receipts WHERE ticket = ticket_);
    END IF;
    INSERT INTO salvor.receipts VALUES (ticket_);
    DELETE FROM salvor.records WHERE run = key_;
    DELETE FROM salvor.mail WHERE run = key_;
    DELETE FROM salvor.lingerers WHERE run = key_;
    DELETE FROM salvor.labels WHERE label = ANY (pairs) AND run = key_;
    RETURN true;
END $$;

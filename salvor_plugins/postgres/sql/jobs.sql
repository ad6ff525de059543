
-- Called by the commit that leaves a run due, so a run that is driven where it starts makes no job.
-- A job says only "look at this queue". There is none when nobody listens, when enough are waiting
-- already, or for a timer so distant that every worker will `look_ahead` before it ends.
CREATE FUNCTION wake(queue text, due bigint) RETURNS void LANGUAGE plpgsql
SET search_path = salvor_jobs AS $$
DECLARE
    at timestamptz := to_timestamp(due / 1e9);
BEGIN
    IF at < now() + interval '1 minute' AND EXISTS (
        SELECT FROM procrastinate_workers WHERE last_heartbeat > now() - interval '60 seconds'
    ) THEN
        PERFORM procrastinate_defer_jobs_v1(ARRAY(
            SELECT (name, 'wake', 0, NULL, NULL, '{}', CASE WHEN at > now() THEN at END)
                ::procrastinate_job_to_defer_v1
            FROM unnest(ARRAY['salvor_any', 'salvor_' || coalesce(queue, 'default')]) AS name
            WHERE NOT EXISTS (
                SELECT FROM procrastinate_jobs WHERE queue_name = name AND status = 'todo'
                    AND (scheduled_at IS NULL OR scheduled_at <= greatest(at, now()))
                OFFSET 7
            )
        ));
    END IF;
END $$;

-- A job is only a hint, so it does not matter whether its worker is dead or slow.
CREATE FUNCTION tidy(stalled_after interval) RETURNS void LANGUAGE sql AS $$
    DELETE FROM procrastinate_jobs WHERE id IN (
        SELECT id FROM procrastinate_jobs AS job
        WHERE status = 'doing' AND NOT EXISTS (
            SELECT FROM procrastinate_events WHERE job_id = job.id AND at > now() - stalled_after
        ) FOR UPDATE SKIP LOCKED
    )
$$;

-- All that a worker with nothing to do needs to know, in one transaction: whether a job or a run of
-- its queues is due, and the seconds until one could fall due with no job being added. That is when
-- a timer ends, a lease lapses or a job stalls. `run_queues` is null for all of them.
CREATE FUNCTION look_ahead(
    me bigint, job_queues text[], run_queues text[], stalled_after interval,
    OUT job_due boolean, OUT run_due boolean, OUT seconds float8
) LANGUAGE plpgsql SET search_path = salvor_jobs SET enable_seqscan = off SET jit = off AS $$
DECLARE
    lapsed bigint[] := salvor.lapsed(me);
    now_ns bigint := extract(epoch FROM now()) * 1e9;
    horizon_ns bigint := now_ns + 60e9;
    next_timer bigint;
    next_job timestamptz;
    next_stall timestamptz;
    next_lapse timestamptz;
BEGIN
    PERFORM tidy(stalled_after);
    SELECT coalesce(bool_or(scheduled_at IS NULL OR scheduled_at <= now()), false),
        min(scheduled_at) FILTER (WHERE scheduled_at > now())
    INTO job_due, next_job
    FROM procrastinate_jobs WHERE queue_name = ANY (job_queues) AND status = 'todo';
    SELECT min(at) + stalled_after INTO next_stall
    FROM procrastinate_jobs AS job JOIN procrastinate_events ON job_id = job.id
    WHERE queue_name = ANY (job_queues) AND status = 'doing' AND at > now() - stalled_after;

    run_due := EXISTS (
        SELECT FROM (
            SELECT queue FROM salvor.runs WHERE owner IS NULL AND due_at <= 0
            UNION ALL
            SELECT queue FROM salvor.runs WHERE owner IS NULL AND due_at > 0 AND due_at <= now_ns
            UNION ALL
            SELECT queue FROM salvor.runs WHERE owner = ANY (lapsed) AND due_at <= now_ns
        ) AS due WHERE run_queues IS NULL OR coalesce(queue, 'default') = ANY (run_queues)
    );
    SELECT due_at INTO next_timer FROM salvor.runs
    WHERE owner IS NULL AND due_at > 0 AND due_at > now_ns AND due_at < horizon_ns
        AND (run_queues IS NULL OR coalesce(queue, 'default') = ANY (run_queues))
    ORDER BY due_at LIMIT 1;
    -- After an outage a lease outlasts its term, until `lapsed` says otherwise.
    SELECT min(greatest(renewed_at + lease, now() + lease / 20)) INTO next_lapse
    FROM salvor.drivers WHERE id <> me AND id <> ALL (lapsed);

    seconds := least(
        extract(epoch FROM least(next_job, next_stall, next_lapse) - now()),
        (coalesce(next_timer, horizon_ns) - now_ns) / 1e9
    );
END $$;

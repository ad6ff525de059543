
-- Called by the commit that leaves a run due, so a run that is driven where it starts makes no job.
-- A job says only "look at this queue". Workers poll as well, so there is none when nobody listens,
-- when enough are waiting already, or for a timer so distant that a poll's delay is nothing to it.
CREATE FUNCTION wake(queue text, due bigint) RETURNS void LANGUAGE plpgsql
SET search_path = salvor_jobs AS $$
DECLARE
    at timestamptz := to_timestamp(due / 1e9);
BEGIN
    IF at < now() + interval '1 minute' AND EXISTS (
        SELECT FROM procrastinate_workers WHERE last_heartbeat > now() - interval '30 seconds'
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

-- Both kinds of job are safe to repeat, so it does not matter whether their worker is dead or slow.
CREATE FUNCTION tidy(stalled_after interval) RETURNS void LANGUAGE sql AS $$
    WITH stalled AS (
        SELECT id, task_name FROM procrastinate_jobs AS job
        WHERE status = 'doing' AND NOT EXISTS (
            SELECT FROM procrastinate_events WHERE job_id = job.id AND at > now() - stalled_after
        ) FOR UPDATE SKIP LOCKED
    ), dropped AS (
        DELETE FROM procrastinate_jobs WHERE id IN (SELECT id FROM stalled WHERE task_name = 'wake')
    )
    UPDATE procrastinate_jobs SET status = 'todo'
    WHERE id IN (SELECT id FROM stalled WHERE task_name = 'tick')
$$;

"""The text of a C file. ``$p`` and ``$P`` are its prefix, which every name has so that two files fit in one program."""

SOURCE = """\
/*
 * A policy that was learnt by sb3-tdac. It is C99, needs only <math.h> (link with -lm), and allocates nothing.
 * Do not compile it with -ffast-math, which removes the checks for NaN.
 *
 *     #include "$file"
 *
 *     ${p}_state state;
 *     double observation[${P}_N_OBSERVATIONS], action[${P}_N_ACTIONS];
 *
 *     ${p}_reset(&state);                                     -- at the start, and whenever an episode begins
 *     int status = ${p}_step(&state, observation, 0, action); -- at every step
 *     ${p}_applied(&state, really_done);                      -- only if something else was done instead
 *
 * Or compile this file by itself, and define ${P}_DECLARATIONS_ONLY wherever you include it.
 *
 * The state holds the history of $history earlier step(s), and keeps each action for $hold step(s).
 * Use one for each plant. A state of zero bytes has been reset.
 *
 * In place of the 0 you may pass a mask: ${P}_N_FLAGS flags, one for each value of each label of the action, which are
 * not 0 where that value is allowed. If ${P}_NEEDS_MASK is 1, you must.
 *
 * The status is one of:
 *     ${P}_OK
 *     ${P}_OUTSIDE: a reading is far outside the range that training saw, ${p}_low to ${p}_high.
 *         The action is still the policy's, but it is a guess.
 *     ${P}_BAD_INPUT: a NaN, an infinity, an unknown label, or a mask that is missing or allows nothing.
 *         The action is the last one again (at first, the nearest to 0), and the history starts afresh.
 *         If that goes on, switch to something safe.
 *
$about
 */
#ifndef ${P}_DECLARED
#define ${P}_DECLARED

#define ${P}_N_OBSERVATIONS $n_observations
#define ${P}_N_ACTIONS $n_actions
#define ${P}_N_FLAGS $n_flags
#define ${P}_NEEDS_MASK $needs_mask
#define ${P}_HOLD $hold
#define ${P}_HISTORY $history

#ifdef __cplusplus
extern "C" {
#endif

enum { ${P}_BAD_INPUT = -1, ${P}_OK = 0, ${P}_OUTSIDE = 1 };

typedef struct {
    double done[${P}_N_ACTIONS], held[${P}_N_ACTIONS];
    double window[$n_inputs]; /* what the network last saw */
    long n_held; /* the steps for which the action has been held; 0 if there is no past */
    int has_acted;
} ${p}_state;

extern const unsigned long ${p}_state_size; /* in bytes, for callers in other languages */
extern const double ${p}_low[${P}_N_OBSERVATIONS], ${p}_high[${P}_N_OBSERVATIONS];

void ${p}_reset(${p}_state *state);
int ${p}_step(${p}_state *state, const double *observation, const unsigned char *mask, double *action);
/* Returns ${P}_BAD_INPUT, and changes nothing, if the action holds a NaN, an infinity or an unknown label. */
int ${p}_applied(${p}_state *state, const double *action);

#ifdef __cplusplus
}
#endif
#endif

#ifndef ${P}_DECLARATIONS_ONLY
#include <math.h>

typedef $real ${p}_real;

const unsigned long ${p}_state_size = sizeof(${p}_state);
const double ${p}_low[${P}_N_OBSERVATIONS] = {
$low
};
const double ${p}_high[${P}_N_OBSERVATIONS] = {
$high
};

/* A label has n_values from first. An amount is shifted, scaled and, unless clip is 0, clipped. */
static const struct ${p}_reading {
    long place, n_values;
    int is_one_hot, is_single;
    double first, shift, scale, clip, margin;
} ${p}_readings[] = {
$readings
};

/* 1 for each number whose past is kept as differences. */
static const double ${p}_amounts[] = {
$amounts
};

/* How a past action is shown: a component itself, or whether it had a label. */
static const struct ${p}_slot {
    int component, is_label;
    double label, idle;
} ${p}_slots[] = {
$slots
};

/* Mode $untouched leaves an input alone, and mode $binary leaves its 0 and 1 alone. */
static const struct ${p}_input {
    int mode;
    double mean, factor;
} ${p}_inputs[] = {
$inputs
};

/* activation(norm(gain W x + b) + shift). W starts at offset, and b follows. With an epsilon of 0 there is no norm. */
static const struct ${p}_layer {
    long n_in, n_out, offset;
    int has_bias, activation;
    double gain, slope, epsilon, shift;
} ${p}_layers[] = {
$layers
};

static const ${p}_real ${p}_weights[] = {
$weights
};

/* An amount comes from outputs[at]. A label is that of the largest of n_values outputs. */
static const struct ${p}_component {
    long at, mask_at, n_values;
    int is_whole, is_single;
    double low, high, centre, radius, unit, dead, rest;
} ${p}_components[] = {
$components
};

static double ${p}_within(double x, double low, double high) {
    return x < low ? low : x > high ? high : x;
}

/* A tie goes to the even number. Small targets, such as AVR, have no function for this. */
static double ${p}_nearest(double x) {
    const double up = floor(x + 0.5);
    return up - x >= 0.5 && fabs(fmod(up, 2)) > 0 ? up - 1 : up;
}

static int ${p}_is_sound(double x, double first, long n_values) {
    return fabs(x) <= $largest && (n_values == 0 || (x >= first && x < first + (double)n_values && x <= floor(x)));
}

static int ${p}_encode(const double *observation, double *frame) {
    int status = ${P}_OK;
    for (long i = 0; i < $n_frame; i++) frame[i] = 0;
    for (long i = 0; i < ${P}_N_OBSERVATIONS; i++) {
        const struct ${p}_reading *reading = &${p}_readings[i];
        double x = observation[i];
        if (!${p}_is_sound(x, reading->first, reading->n_values)) return ${P}_BAD_INPUT;
        if (reading->is_single) x = (float)x;
        if (${p}_low[i] - x > reading->margin || x - ${p}_high[i] > reading->margin) status = ${P}_OUTSIDE;
        x = (x - reading->shift) / reading->scale;
        if (reading->clip > 0) x = (float)${p}_within(x, -reading->clip, reading->clip);
        if (reading->is_one_hot) frame[reading->place + (long)(x - reading->first)] = 1;
        else frame[reading->place] = x;
    }
    return status;
}

/* The window is the present frame, and then for each earlier step, newest first, its frame and its action. */
static void ${p}_recall(${p}_state *state, const double *frame) {
    const long n = $n_frame, stride = n + $n_slots, size = $n_inputs;
    const int is_start = state->n_held == 0;
    double *window = state->window;
    for (long i = size - 1; i >= n; i--) {
        const long j = (i - n) % stride;
        if (!is_start && i >= n + stride) {
            window[i] = window[i - stride];
        } else if (j < n) {
            window[i] = (is_start ? frame[j] : window[j]) - ${p}_amounts[j] * frame[j];
        } else {
            const struct ${p}_slot *slot = &${p}_slots[j - n];
            const double done = state->done[slot->component];
            window[i] = is_start ? slot->idle : slot->is_label ? (fabs(done - slot->label) < 0.5) : done;
        }
    }
    for (long i = 0; i < n; i++) window[i] = frame[i];
}

static double ${p}_activate(int activation, double x, double slope) {
    (void)slope;
    switch (activation) {
$activations
    }
    return x;
}

static void ${p}_forward(const double *window, ${p}_real *values) {
    ${p}_real sums[$widest];
    for (long i = 0; i < $n_inputs; i++) {
        const struct ${p}_input *input = &${p}_inputs[i];
        const double x = window[i];
        const int is_left = input->mode == $untouched || (input->mode == $binary && ${p}_is_sound(x, 0, 2));
        values[i] = (${p}_real)(is_left ? x : ${p}_within((x - input->mean) * input->factor, -$clip, $clip));
    }
    for (int index = 0; index < $n_layers; index++) {
        const struct ${p}_layer *layer = &${p}_layers[index];
        const ${p}_real *weights = ${p}_weights + layer->offset;
        const long n_in = layer->n_in, n_out = layer->n_out;
        double mean = 0, variance = 0, shrink = 1;
        for (long i = 0; i < n_out; i++) {
            ${p}_real sum = 0;
            for (long j = 0; j < n_in; j++) sum += weights[i * n_in + j] * values[j];
            sums[i] = (${p}_real)layer->gain * sum + (layer->has_bias ? weights[n_in * n_out + i] : 0);
        }
        if (layer->epsilon > 0) {
            for (long i = 0; i < n_out; i++) mean += sums[i];
            mean /= (double)n_out;
            for (long i = 0; i < n_out; i++) variance += (sums[i] - mean) * (sums[i] - mean);
            shrink = 1 / sqrt(variance / (double)n_out + layer->epsilon);
        }
        for (long i = 0; i < n_out; i++) {
            const double x = (sums[i] - mean) * shrink + layer->shift;
            values[i] = (${p}_real)${p}_activate(layer->activation, x, layer->slope);
        }
    }
}

/* Unless unit is 0, the scale is linear below it and logarithmic above, with a dead zone that gives exactly 0. */
static double ${p}_amount(const struct ${p}_component *part, double output) {
    if (part->unit <= 0) return part->centre + part->radius * output;
    const double y = part->centre + part->radius * tanh(output);
    return part->unit * sinh(y - ${p}_within(y, -part->dead, part->dead));
}

/* Returns 0 if the network has overflowed, or if the mask allows nothing. */
static int ${p}_choose(const double *window, const unsigned char *mask, double *action) {
    ${p}_real outputs[$widest] = {0};
    const long gate_at = $gate_at; /* unless it is 0, the output that decides whether to do nothing */
    ${p}_forward(window, outputs);
    int rests = gate_at > 0 && outputs[gate_at] > 0;
    for (long i = 0; i < ${P}_N_ACTIONS; i++) {
        const struct ${p}_component *part = &${p}_components[i];
        const ${p}_real *own = outputs + part->at;
        long best = part->n_values ? -1 : 0;
        for (long j = 0; j < part->n_values; j++) {
            if ((!mask || mask[part->mask_at + j]) && (best < 0 || own[j] > own[best])) best = j;
        }
        if (best < 0 || !${p}_is_sound(own[best], 0, 0)) return 0;
        const double x = ${p}_within(${p}_amount(part, own[0]), part->low, part->high);
        if (part->n_values) action[i] = part->low + (double)best;
        else action[i] = part->is_whole ? ${p}_nearest(x) : part->is_single ? (float)x : x;
        if (mask && part->n_values && !mask[part->mask_at]) rests = 0;
    }
    for (long i = 0; rests && i < ${P}_N_ACTIONS; i++) action[i] = ${p}_components[i].rest;
    return 1;
}

/* The last action, or the nearest to it that is allowed. */
static void ${p}_repeat(const ${p}_state *state, const unsigned char *mask, double *action) {
    for (long i = 0; i < ${P}_N_ACTIONS; i++) {
        const struct ${p}_component *part = &${p}_components[i];
        const double wanted = ${p}_within(state->has_acted ? state->done[i] : 0, part->low, part->high);
        double distance = $largest;
        action[i] = wanted;
        for (long j = 0; mask && j < part->n_values; j++) {
            const double value = part->low + (double)j;
            if (mask[part->mask_at + j] && fabs(value - wanted) < distance) {
                action[i] = value;
                distance = fabs(value - wanted);
            }
        }
    }
}

void ${p}_reset(${p}_state *state) {
    for (long i = 0; i < ${P}_N_ACTIONS; i++) state->done[i] = state->held[i] = 0;
    state->n_held = 0;
    state->has_acted = 0;
}

int ${p}_step(${p}_state *state, const double *observation, const unsigned char *mask, double *action) {
    double frame[$n_frame];
    int status = ${P}_NEEDS_MASK && !mask ? ${P}_BAD_INPUT : ${p}_encode(observation, frame);
    int is_due = state->n_held <= 0 || state->n_held >= ${P}_HOLD;
    for (long i = 0; mask && !is_due && i < ${P}_N_ACTIONS; i++) { /* A held action may have become forbidden. */
        const struct ${p}_component *part = &${p}_components[i];
        is_due = part->n_values && !mask[part->mask_at + (long)(state->held[i] - part->low)];
    }
    if (status != ${P}_BAD_INPUT) {
        ${p}_recall(state, frame);
        if (is_due && !${p}_choose(state->window, mask, state->held)) status = ${P}_BAD_INPUT;
    }
    if (status == ${P}_BAD_INPUT) ${p}_repeat(state, mask, state->held);
    for (long i = 0; i < ${P}_N_ACTIONS; i++) action[i] = state->done[i] = state->held[i];
    state->n_held = status == ${P}_BAD_INPUT ? 0 : is_due ? 1 : state->n_held + 1;
    state->has_acted = 1;
    return status;
}

int ${p}_applied(${p}_state *state, const double *action) {
    for (long i = 0; i < ${P}_N_ACTIONS; i++) {
        if (!${p}_is_sound(action[i], ${p}_components[i].low, ${p}_components[i].n_values)) return ${P}_BAD_INPUT;
    }
    for (long i = 0; i < ${P}_N_ACTIONS; i++) state->done[i] = action[i];
    state->has_acted = 1;
    return ${P}_OK;
}
#endif
"""

/* The FMI 2.0 interface round a network. Value references number the inputs from 0, and then the outputs. */
#include <stdlib.h>
#include <string.h>

/* An importer supplies the standard's header, which gives the functions their prefix. Without one, as when
   jaxflux compiles this file, the few types that it needs are declared here. */
#ifdef __has_include
#if !__has_include("fmi2Functions.h")
#define FMU_STANDS_ALONE
#endif
#endif

#ifndef FMU_STANDS_ALONE
#include "fmi2Functions.h"
#define NAMED(function) function
#define API
#else
#define JOIN_AS_WRITTEN(a, b) a##b
#define JOIN(a, b) JOIN_AS_WRITTEN(a, b)
#ifdef FMI2_FUNCTION_PREFIX
#define NAMED(function) JOIN(FMI2_FUNCTION_PREFIX, function)
#else
#define NAMED(function) function
#endif
#ifdef _WIN32
#define API __declspec(dllexport)
#else
#define API __attribute__((visibility("default")))
#endif
typedef enum { fmi2OK, fmi2Warning, fmi2Discard, fmi2Error } fmi2Status;
typedef int fmi2Type, fmi2StatusKind;
typedef struct {
    void (*logger)(void *environment, const char *instance, fmi2Status, const char *category, const char *message, ...);
    void *(*allocate)(size_t, size_t);
    void (*release)(void *);
    void (*step_finished)(void *, fmi2Status);
    void *componentEnvironment;
} fmi2CallbackFunctions;
typedef struct {
    int new_states_needed, terminate, nominals_changed, states_changed, next_time_defined;
    double next_time;
} fmi2EventInfo;
#endif

typedef struct {
    /* `sampled` holds the inputs as they were when the running period began. */
    FMU_REAL x[FMU_INPUTS], sampled[FMU_INPUTS], y[FMU_OUTPUTS], state[FMU_STATES + 1];
    double elapsed, period, steps;
    int stale, has_sampled;
} Values;
typedef struct {
    Values values;
    void (*log)(void *, const char *, fmi2Status, const char *, const char *, ...);
    void *environment;
    char name[64];
} Instance;

static Values *values_of(void *c) { return &((Instance *)c)->values; }

static fmi2Status fail(void *component, const char *message)
{
    Instance *c = component;
    if (c->log) c->log(c->environment, c->name, fmi2Error, "logStatusError", message);
    return fmi2Error;
}

#if FMU_STATES
static void start(Values *v) { FMU_RESET(v->state); }

/* Until the first period ends, the outputs show what it will give. */
static void refresh(Values *v)
{
    if (v->steps > 0) return;
    FMU_STEP(v->state, v->has_sampled ? v->sampled : v->x, v->y);
    start(v);
}

/* The network keeps its own clock: it samples the inputs when a period begins, and steps when it ends. */
static fmi2Status advance(void *c, double time, double size)
{
    Values *v = values_of(c);
    if (v->elapsed == 0) v->period = FMU_SAMPLE_TIME > 0 ? FMU_SAMPLE_TIME : size;
    v->stale = 1;
    v->elapsed += size;
    double end = v->elapsed / v->period, slack = 1e-4 + 1e-15 * fabs(time) / v->period;
    if (!(end < 1e15)) return fail(c, "the communication step must end at a finite time");
    if (FMU_SAMPLE_TIME <= 0) {
        /* Without a sample time each communication step is a period, so none may be shorter or longer. */
        if (fabs(size / v->period - 1) > 1e-3 + slack) return fail(c, "the step has changed: export with sample_time=");
        end = v->steps + 1;
    }
    while (v->steps < end - slack) {
        if (!v->has_sampled) memcpy(v->sampled, v->x, sizeof v->x);
        v->has_sampled = v->steps + 1 > end + slack;
        if (v->has_sampled) break;
        FMU_STEP(v->state, v->sampled, v->y);
        v->steps++;
    }
    return fmi2OK;
}
#else
static void start(Values *v) { (void)v; }
static void refresh(Values *v) { FMU_COMPUTE(v->x, v->y); }
static fmi2Status advance(void *c, double time, double size) { (void)c, (void)time, (void)size; return fmi2OK; }
#endif

API const char *NAMED(fmi2GetTypesPlatform)(void) { return "default"; }
API const char *NAMED(fmi2GetVersion)(void) { return "2.0"; }

API fmi2Status NAMED(fmi2Reset)(void *c)
{
    static const double starts[FMU_INPUTS] = FMU_STARTS;
    Values *v = values_of(c);
    memset(v, 0, sizeof *v);
    for (size_t i = 0; i < FMU_INPUTS; i++) v->x[i] = (FMU_REAL)starts[i];
    v->stale = 1;
    start(v);
    return fmi2OK;
}

API void *NAMED(fmi2Instantiate)(const char *name, fmi2Type type, const char *guid, const char *resources,
                                 const fmi2CallbackFunctions *callbacks, int visible, int logging)
{
    Instance *c = calloc(1, sizeof *c);
    (void)type, (void)resources, (void)visible, (void)logging;
    if (!c) return NULL;
    if (callbacks) c->log = callbacks->logger, c->environment = callbacks->componentEnvironment;
    if (name) strncpy(c->name, name, sizeof c->name - 1);
    if (!guid || strcmp(guid, FMU_GUID)) {
        fail(c, "modelDescription.xml belongs to another model");
        free(c);
        return NULL;
    }
    NAMED(fmi2Reset)(c);
    return c;
}

API void NAMED(fmi2FreeInstance)(void *c) { free(c); }

API fmi2Status NAMED(fmi2SetReal)(void *c, const unsigned *references, size_t count, const double *values)
{
    for (size_t i = 0; i < count; i++) {
        if (references[i] >= FMU_INPUTS) return fail(c, "only an input can be set");
        values_of(c)->x[references[i]] = (FMU_REAL)values[i];
        values_of(c)->stale = 1;
    }
    return fmi2OK;
}

API fmi2Status NAMED(fmi2GetReal)(void *c, const unsigned *references, size_t count, double *values)
{
    Values *v = values_of(c);
    if (v->stale) refresh(v);
    v->stale = 0;
    for (size_t i = 0; i < count; i++) {
        if (references[i] >= FMU_INPUTS + FMU_OUTPUTS) return fail(c, "no variable has this value reference");
        values[i] = references[i] < FMU_INPUTS ? v->x[references[i]] : v->y[references[i] - FMU_INPUTS];
    }
    return fmi2OK;
}

API fmi2Status NAMED(fmi2DoStep)(void *c, double time, double size, int final)
{
    (void)final;
    return size > 0 ? advance(c, time, size) : fmi2OK;
}

API fmi2Status NAMED(fmi2GetFMUstate)(void *c, void **saved)
{
    if (!*saved && !(*saved = malloc(sizeof(Values)))) return fail(c, "out of memory");
    memcpy(*saved, values_of(c), sizeof(Values));
    return fmi2OK;
}

API fmi2Status NAMED(fmi2SetFMUstate)(void *c, void *saved)
{
    memcpy(values_of(c), saved, sizeof(Values));
    return fmi2OK;
}

API fmi2Status NAMED(fmi2FreeFMUstate)(void *c, void **saved)
{
    (void)c;
    free(*saved);
    *saved = NULL;
    return fmi2OK;
}

API fmi2Status NAMED(fmi2NewDiscreteStates)(void *c, fmi2EventInfo *events)
{
    (void)c;
    memset(events, 0, sizeof *events);
    return fmi2OK;
}

API fmi2Status NAMED(fmi2CompletedIntegratorStep)(void *c, int final, int *event, int *terminate)
{
    (void)c, (void)final;
    *event = *terminate = 0;
    return fmi2OK;
}

/* The standard requires the rest, though a network has nothing to do in them. */
#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Wunused-parameter"
#endif
#define IDLE(function, ...) API fmi2Status NAMED(function)(__VA_ARGS__) { return fmi2OK; }
#define UNSUPPORTED(function, ...) \
    API fmi2Status NAMED(function)(void *c, __VA_ARGS__) { return fail(c, #function " is not supported"); }
#define NO_VARIABLES(function, type) \
    API fmi2Status NAMED(function)(void *c, const unsigned *references, size_t count, type *values) \
    { return count ? fail(c, "all variables are real") : fmi2OK; }
#define NO_STATUS(function, type) \
    API fmi2Status NAMED(function)(void *c, fmi2StatusKind kind, type *value) { return fmi2Discard; }

IDLE(fmi2SetDebugLogging, void *c, int on, size_t count, const char *const *categories)
IDLE(fmi2SetupExperiment, void *c, int has_tolerance, double tolerance, double from, int stops, double to)
IDLE(fmi2EnterInitializationMode, void *c)
IDLE(fmi2ExitInitializationMode, void *c)
IDLE(fmi2Terminate, void *c)
IDLE(fmi2CancelStep, void *c)
IDLE(fmi2EnterEventMode, void *c)
IDLE(fmi2EnterContinuousTimeMode, void *c)
IDLE(fmi2SetTime, void *c, double time)
IDLE(fmi2SetContinuousStates, void *c, const double *values, size_t count)
IDLE(fmi2GetContinuousStates, void *c, double *values, size_t count)
IDLE(fmi2GetNominalsOfContinuousStates, void *c, double *values, size_t count)
IDLE(fmi2GetDerivatives, void *c, double *values, size_t count)
IDLE(fmi2GetEventIndicators, void *c, double *values, size_t count)
NO_VARIABLES(fmi2GetInteger, int)
NO_VARIABLES(fmi2SetInteger, const int)
NO_VARIABLES(fmi2GetBoolean, int)
NO_VARIABLES(fmi2SetBoolean, const int)
NO_VARIABLES(fmi2GetString, const char *)
NO_VARIABLES(fmi2SetString, const char *const)
NO_STATUS(fmi2GetStatus, fmi2Status)
NO_STATUS(fmi2GetRealStatus, double)
NO_STATUS(fmi2GetIntegerStatus, int)
NO_STATUS(fmi2GetBooleanStatus, int)
NO_STATUS(fmi2GetStringStatus, const char *)
UNSUPPORTED(fmi2SerializedFMUstateSize, void *saved, size_t *size)
UNSUPPORTED(fmi2SerializeFMUstate, void *saved, char *bytes, size_t size)
UNSUPPORTED(fmi2DeSerializeFMUstate, const char *bytes, size_t size, void **saved)
UNSUPPORTED(fmi2SetRealInputDerivatives, const unsigned *references, size_t count, const int *orders, const double *values)
UNSUPPORTED(fmi2GetRealOutputDerivatives, const unsigned *references, size_t count, const int *orders, double *values)
UNSUPPORTED(fmi2GetDirectionalDerivative, const unsigned *outputs, size_t output_count, const unsigned *inputs,
            size_t input_count, const double *direction, double *result)
